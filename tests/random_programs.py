"""Seeded random programs, meshes and specs, each compared with one device.

python -m tests.random_programs 5000 [first seed] [--lengths] [--experts]

With --lengths, one dim of the batch changes from call to call. With --experts, each program has a mixture of experts.
"""

import copy
import math
import random
import re
import sys
import traceback
from collections import Counter
from dataclasses import replace

import torch
import torch.nn.functional as F

import autopar as ap
from autopar.ir.strategy import SCHEDULES
from tests.support import Tensors, assert_matches_one_device

SIZES = [1, 2, 3, 4, 4, 5, 6, 6, 8]

LENGTHS = [7, 9, 13, 8, 12]
"""No other size is a multiple of the first, so a program shows which of its numbers follow from it."""

PIPELINED = 0.5
"""The share of programs that get stages and microbatches, as far as they can have them."""


class Draft:
    """A program under construction: lines of Python, each run at once to learn its result's shape."""

    def __init__(self, seed, lengths=False):
        self.rng = random.Random(seed)
        torch.manual_seed(seed)
        names = self.rng.sample(["dp", "tp", "cp"], self.rng.choice([1, 2, 2, 3]))
        self.sizes = {name: self.rng.choice([1, 2, 2, 3] if len(names) > 1 else [2, 3, 4]) for name in names}
        self.weights, self.batch, self.specs, self.lines = {}, [], {}, []
        self.scope = {"torch": torch, "F": F, "ap": ap, "mesh": ap.Mesh(**self.sizes)}
        self.values = []
        shape = self.rng.choices(SIZES, k=self.rng.randint(1, 4))
        if lengths:
            shape[self.rng.randrange(len(shape))] = LENGTHS[0]
        self.add(f"{self.data(torch.randn(shape, dtype=torch.float64))} * {self.weight(*self.broadcasting(shape))}")

    def spec(self, ndim):
        dims = [[] for _ in range(ndim)]
        for axis in self.rng.sample(list(self.sizes), len(self.sizes)):
            if ndim and self.rng.random() < 0.65:
                self.rng.choice(dims).append(axis)
        return tuple(tuple(axes) or self.rng.choice([None, ap.ANY]) for axes in dims)

    def weight(self, *shape):
        name = f"w{len(self.weights)}"
        self.weights[name] = self.scope[name] = torch.randn(shape, dtype=torch.float64)
        if self.rng.random() < 0.5:
            self.specs[name] = self.spec(len(shape))
        return name

    def data(self, tensor):
        name = f"x{len(self.batch)}"
        if self.rng.random() < 0.5:
            self.specs[f"batch.{len(self.batch)}"] = self.spec(tensor.ndim)
        self.batch.append(tensor)
        self.scope[name] = tensor
        return name

    def ids(self, limit, *shape):
        return self.data(torch.randint(limit, shape))

    def broadcasting(self, shape):
        return [self.rng.choice([size, size, 1]) for size in shape[self.rng.randint(0, len(shape)) // 2 :]]

    def add(self, expression, before=None):
        name = f"v{len(self.values)}"
        lines = [*([before.replace("$", name)] if before else []), f"{name} = {expression}".replace("$", name)]
        exec("\n".join(lines), self.scope)
        self.lines += lines
        self.values.append(name)

    def grow(self, family=None):
        name = self.rng.choice(self.values[-3:] + self.values[-1:] * 3)
        shape = list(self.scope[name].shape)
        if not shape or math.prod(shape) > 1500:
            self.add(f"{name}.sum() * {self.weight(*self.rng.choices(SIZES, k=2))}.tanh() / 10")
        else:
            family = family or self.rng.choice(
                [pointwise, product, view, view, sliced, indexed, in_place, reduction, norm, marked]
            )
            made = self.rng.choice(family(self, name, shape, self.rng.randrange(len(shape))))()
            self.add(*made if isinstance(made, tuple) else [made])

    def source(self):
        inputs = ", ".join(f"x{index}" for index in range(len(self.batch)))
        total = " + ".join(f"{name}.sin().mean()" for name in self.values[-2:])
        body = [*(f"{name} = model.{name}" for name in self.weights), *self.lines, f"return {total}, {self.values[-1]}"]
        return "\n    ".join([f"def loss(model, {inputs}):", *body])


def stretched(tensor, length):
    """Repeats the start of each dim that follows from the length."""
    for dim, size in enumerate(tensor.shape):
        if size % LENGTHS[0] == 0:
            tensor = tensor.index_select(dim, torch.arange(size // LENGTHS[0] * length) % size)
    return tensor


def for_any_length(draft):
    """Rewrites the draft in terms of the length `n`, without the steps that fit only the first. Returns batches."""

    def in_terms_of_n(text):
        return re.sub(r"(?<![\w.])[1-9]\d*(?![\w.])", lambda found: _multiple_of_n(int(found[0])), text)

    head = [f"n = x0.shape[{draft.batch[0].shape.index(LENGTHS[0])}]"]
    for name, weight in draft.weights.items():
        ranges = [in_terms_of_n(f":{size}") for size in weight.shape]
        head += [f"{name} = {name}[{', '.join(ranges)}]"] if any("n" in each for each in ranges) else []
        draft.weights[name] = stretched(weight, 2 * max(LENGTHS))
    draft.lines = [*head, *map(in_terms_of_n, draft.lines)]
    batches = [[stretched(tensor, length) for tensor in draft.batch] for length in LENGTHS]
    while True:
        exec(draft.source(), draft.scope)
        try:
            for batch in batches:
                draft.scope["loss"](Tensors(**draft.weights), *copy.deepcopy(batch))
            return batches
        except (RuntimeError, IndexError, ValueError):
            last = draft.values.pop()
            while last in draft.lines[-1]:
                draft.lines.pop()


def _multiple_of_n(number):
    return f"({number // LENGTHS[0]} * n)" if number % LENGTHS[0] == 0 else str(number)


def pointwise(p, x, shape, dim):
    alike = p.rng.choice([name for name in p.values if list(p.scope[name].shape) == shape])
    return [
        lambda: f"{x}.{p.rng.choice(['tanh', 'sin', 'sigmoid', 'neg'])}()",
        lambda: f"F.{p.rng.choice(['gelu', 'silu', 'softplus'])}({x})",
        lambda: f"{x} {p.rng.choice('+-*')} {p.weight(*p.broadcasting(shape))}",
        lambda: f"{x} {p.rng.choice('+-')} {alike} * 0.5",
        lambda: f"{x} * {alike}.cos()",
        lambda: f"{x} / 3 + 1",
        lambda: f"torch.where({p.ids(2, *p.broadcasting(shape))} > 0, {x}, {alike}.sin())",
        lambda: f"{x} * torch.arange({shape[-1]}).double().cos()",
    ]


def product(p, x, shape, dim):
    size = p.rng.choice(SIZES)
    return [
        lambda: f"{x} @ {p.weight(shape[-1], size)} / 2",
        lambda: f"F.linear({x}, {p.weight(size, shape[-1])}, {p.weight(size)})",
        lambda: f"{x} @ {p.weight(shape[-1])}",
        lambda: f"({x} @ {x}.mT).tanh()" if len(shape) > 1 else f"{x}[:, None] * {x}",
    ]


def view(p, x, shape, dim):
    rest, regrouped = math.prod(shape), []
    for _ in range(p.rng.randint(0, 3)):
        regrouped.append(p.rng.choice([size for size in range(1, 13) if rest % size == 0]))
        rest //= regrouped[-1]
    return [
        lambda: f"{x}.reshape({[*regrouped, rest]})",
        lambda: f"{x}.flatten({dim}, {min(dim + 1, len(shape) - 1)})",
        lambda: f"{x}.unflatten({dim}, ({math.gcd(shape[dim], p.rng.choice([2, 3]))}, -1))",
        lambda: f"{x}.permute({p.rng.sample(range(len(shape)), len(shape))})",
        lambda: f"{x}.transpose({dim}, -1)",
        lambda: f"{x}.squeeze({dim})",
        lambda: f"{x}.unsqueeze({dim}).expand({[*shape[:dim], 2, *shape[dim:]]})",
        lambda: f"{x}.repeat_interleave(2, {dim})",
    ]


def some_range(p, size):
    start = p.rng.randrange(size)
    return f"{start}:{p.rng.randint(start + 1, size)}:{p.rng.choice([1, 1, 1, 2])}"


def sliced(p, x, shape, dim):
    lead, cut = ":, " * dim, p.rng.randint(0, shape[dim])
    return [
        lambda: f"{x}[{lead}{some_range(p, shape[dim])}]",
        lambda: f"{x}.select({dim}, {p.rng.randrange(shape[dim])})",
        lambda: f"torch.cat({x}.split([{cut}, {shape[dim] - cut}], {dim})[::-1], {dim})",
        lambda: f"torch.cat([{x}, {p.weight(*shape[:dim], 2, *shape[dim + 1 :])}, {x}.cos()], {dim})",
        lambda: f"math.prod({x}.chunk({math.gcd(shape[dim], 2)}, {dim}))",
        lambda: f"torch.stack([{x}, {x}.sin()], {dim})",
        lambda: f"F.pad({x}, ({p.rng.randint(0, 2)}, {p.rng.randint(0, 2)}), value={p.rng.choice([0, 0.5])})",
        lambda: f"{x}.flip({dim})",
        lambda: f"{x}.roll(1, {dim})",
        lambda: f"{x}.tril()" if len(shape) > 1 else f"{x}.diag()",
    ]


def indexed(p, x, shape, dim):
    lead, size, along = ":, " * dim, shape[dim], [*shape[:dim], 3, *shape[dim + 1 :]]
    return [
        lambda: f"{x}[{lead}{p.ids(size, *p.rng.choices([1, 2, 3], k=p.rng.randint(1, 2)))}]",
        lambda: f"{x}[torch.arange({shape[0]}), {p.ids(shape[1], shape[0])}]" if shape[1:] else f"{x}[[0, 0]]",
        lambda: f"{x}.index_select({dim}, {p.ids(size, 4)})",
        lambda: f"{x}.gather({dim}, {p.ids(size, *along)})",
        lambda: f"{x}.scatter_add({dim}, {p.ids(size, *along)}, {p.weight(*along)})",
        lambda: f"{x}.index_add({dim}, {p.ids(size, 3)}, {p.weight(*along)})",
        lambda: f"F.embedding({p.ids(shape[0], 2, 3)}, {x}.reshape({shape[0]}, -1))",
    ]


def in_place(p, x, shape, dim):
    part, copy = f"$[{':, ' * dim}{some_range(p, shape[dim])}]", f"$ = {x}.contiguous().clone()"
    return [
        lambda: ("$", f"{copy}; {part} += {p.weight()}"),
        lambda: ("$", f"{copy}; {part} = {part.replace('$', x)}.sin()"),
        lambda: ("$ + seen", f"{copy}; seen = $.view(-1)[0]; $.transpose({dim}, 0).mul_(0.5)"),
        lambda: ("$", f"{copy}; $.select({dim}, 0).zero_()"),
        lambda: ("$", f"{copy}; $[{p.ids(2, *shape)} > 0] = 0.25"),
        lambda: ("$", f"$ = {x}.new_zeros({shape}); {part}.add_({part.replace('$', x)}); $.tanh_()"),
    ]


def reduction(p, x, shape, dim):
    dims, keep = p.rng.sample(range(len(shape)), p.rng.randint(1, len(shape))), p.rng.random() < 0.5
    # Noise breaks the ties that rounding could decide either way.
    distinct = lambda: f"({x} + {p.weight(*shape)})"  # noqa: E731
    return [
        lambda: f"{x}.{p.rng.choice(['sum', 'mean', 'logsumexp'])}({dims}, {keep})",
        lambda: f"{x}.{p.rng.choice(['sum', 'mean'])}({dims}, {keep})",
        lambda: f"{x}.var({dims}, correction=0, keepdim={keep})",
        lambda: f"torch.linalg.vector_norm({distinct()}, 2, {dims}, {keep})",
        lambda: f"{distinct()}.{p.rng.choice(['amax', 'amin'])}({dims}, {keep})",
        lambda: f"{distinct()}.{p.rng.choice(['max', 'min'])}({dim}, {keep}).values",
        lambda: f"{x} * {distinct()}.argmax({dim}, True)",
        lambda: f"{distinct()}.topk({p.rng.randint(1, shape[dim])}, {dim}).values",
        lambda: f"{x}.cumsum({dim})",
    ]


def norm(p, x, shape, dim):
    def across_batch(template):
        fits = len(shape) > 1 and math.prod(shape) > 2 * shape[1]
        return template() if fits else f"{x}.softmax({dim})"

    def affine():
        return f"{p.weight(shape[1])}, {p.weight(shape[1])}"

    def cross_entropy():
        targets = torch.randint(shape[1], [shape[0], *shape[2:]])
        targets.view(-1)[1::3] = -100
        options = f"label_smoothing={p.rng.choice([0, 0.1])}, reduction={p.rng.choice(['mean', 'sum', 'none'])!r}"
        return f"F.cross_entropy({x}, {p.data(targets)}, {options})"

    row = shape[dim:]
    return [
        lambda: f"{x}.{p.rng.choice(['softmax', 'log_softmax'])}({dim})",
        lambda: f"F.layer_norm({x}, {row}, {p.weight(*row)}, {p.weight(*row)}, 0.1)",
        lambda: f"F.rms_norm({x}, {row}, {p.weight(*row)}, 0.1)",
        lambda: across_batch(lambda: f"F.batch_norm({x}, None, None, {affine()}, True, eps=0.1)"),
        lambda: across_batch(lambda: f"F.group_norm({x}, {math.gcd(shape[1], 2)}, {affine()}, 0.1)"),
        lambda: across_batch(cross_entropy),
        lambda: f"F.mse_loss({x}, {p.weight(*shape)}, reduction={p.rng.choice(['mean', 'none'])!r})",
    ]


def marked(p, x, shape, dim):
    return [lambda: f"ap.shard_tensor({x} * 1, mesh, {p.spec(len(shape))})".replace("ANY", "ap.ANY")]


def routed(p, x, shape, dim):
    """Each row of `x` picks experts, which have two products and some row-wise ops between them."""
    count, width, inner = p.rng.randint(1, 5), shape[-1], p.rng.choice([2, 4, 6])
    chosen = p.rng.randint(1, min(count, 3))

    def table(*shape):
        name = p.weight(count, *shape)
        if p.rng.random() < 0.5:
            axes = p.rng.sample(list(p.sizes), p.rng.randint(1, len(p.sizes)))
            p.specs[name] = (tuple(axes), *[ap.ANY] * len(shape))
        return f"{name}[$i]"

    between = [
        lambda: "$h.tanh()",
        lambda: f"F.silu($h + {table(inner)})",
        lambda: f"F.layer_norm($h, [{inner}], {p.weight(inner)}, None, 0.1)",
        lambda: f"F.rms_norm($h, [{inner}], None, 0.1) * {table(inner)}",
        lambda: "torch.cat([$h[:, ::2].sin(), $h[:, 1::2].clamp(max=0.5)], 1)",
        lambda: "$h.unflatten(1, (2, -1)).softmax(1).flatten(1)",
        lambda: f"$h @ {p.weight(inner, inner)} / 2",
        lambda: "$h * $g.reshape(-1, 1)",
        lambda: "$h - $h.mean(0)",
        lambda: "$h.cumsum(0).sin()",
        lambda: "$h + $h.sum(1, True).cos()",
    ]
    lines = [
        f"$x = {x}.reshape(-1, {width})",
        f"$g, $i = ($x @ {p.weight(width, count)} + {p.weight(count)}).sin().topk({chosen})",
        "$i = $i.flatten()",
        f"$h = torch.bmm($x.repeat_interleave({chosen}, 0)[:, None], {table(width, inner)})[:, 0]",
        *(f"$h = {p.rng.choice(between)()}" for _ in range(p.rng.randint(0, 3))),
        f"$y = torch.bmm({table(width, inner)}, $h[..., None])[..., 0] / 4",
    ]
    result = f"($y.view(-1, {chosen}, {width}) * $g[..., None]).sum(1).view({x}.shape) + {x}"
    return [lambda: (result, "; ".join(lines))]


def check(seed, inductor=False, lengths=False, experts=False):
    """Returns the program with this seed. Raises if it differs from one device, with its source in the message."""
    draft = Draft(seed, lengths)
    draft.scope["math"] = math
    for turn in range(draft.rng.randint(2, 8)):
        draft.grow(routed if experts and turn % 3 == 1 else None)
    batches = for_any_length(draft) if lengths else [draft.batch]
    exec(draft.source(), draft.scope)
    model, mesh = Tensors(**draft.weights), draft.scope["mesh"]
    zero = draft.rng.randrange(4) if {"dp", "cp"} & set(mesh.names) else 0
    strategy = ap.Strategy(zero=zero, bucket_bytes=draft.rng.choice([64, 2**20]), inductor=inductor)
    if seed % 3 == 0:
        strategy = replace(strategy, recompute="cheap")
    if zero and seed % 2 and "dp" in mesh.names and mesh.size <= 6:  # Two replicas of these ranks.
        strategy = replace(strategy, zero_group=draft.sizes["dp"])
        mesh = draft.scope["mesh"] = ap.Mesh(**draft.sizes | {"dp": 2 * draft.sizes["dp"]})
    options = {"strategy": strategy, "tolerance": {"rtol": 1e-7, "atol": 1e-8}}
    options |= {"clip_norm": 0.1} if draft.rng.random() < 0.3 else {}
    if draft.rng.random() < 0.3:
        draft.scope["loss"] = ap.recompute(draft.scope["loss"])
    if draft.rng.random() < PIPELINED:
        mesh = draft.scope["mesh"] = ap.Mesh(pp=draft.rng.randint(1, 3), **dict(zip(mesh.names, mesh.shape)))
        schedule = draft.rng.choice(SCHEDULES)
        options["strategy"] = replace(strategy, microbatches=draft.rng.randint(1, 4), schedule=schedule)
    try:
        for _ in range(2):
            try:
                return assert_matches_one_device(model, draft.scope["loss"], batches, mesh, draft.specs, **options)
            except ap.PlanError as refusal:
                if "can be cut into only" not in str(refusal):
                    raise
                mesh = draft.scope["mesh"] = ap.Mesh(**dict(zip(mesh.names[1:], mesh.shape[1:])))
        return assert_matches_one_device(model, draft.scope["loss"], batches, mesh, draft.specs, **options)
    except Exception as error:
        shapes = {name: list(draft.scope[name].shape) for name in draft.scope if name[0] in "wx" and name[1].isdigit()}
        raise AssertionError(f"seed {seed} on {mesh}, {options}, {draft.specs}, {shapes}:\n{draft.source()}") from error


def main(count, first=0, **options):
    torch.set_num_threads(1)
    failed, compiles = [], Counter()
    for seed in range(first, first + count):
        try:
            compiles[check(seed, **options).compiles] += 1
        except AssertionError:
            failed.append(seed)
            traceback.print_exc(limit=-3)
    print(f"{count - len(failed)} of {count} random programs match one device; these seeds do not: {failed}")
    if options.get("lengths"):
        print(f"Programs by their compiles for {len(LENGTHS)} lengths:", dict(sorted(compiles.items())))
    return bool(failed)


if __name__ == "__main__":
    flags = {each[2:]: True for each in sys.argv[1:] if each.startswith("--")}
    sys.exit(main(*(int(each) for each in sys.argv[1:] if not each.startswith("--")), **flags))
