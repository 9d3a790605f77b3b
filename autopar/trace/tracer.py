"""The recorder for a user's step: it meets their tensors, notes their lines, and says what cannot be static."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from autopar import progress, torch_private
from autopar.errors import TraceError
from autopar.ir import ops
from autopar.ir.formats import channels_last_format
from autopar.ir.graph import ShardedGraph
from autopar.ir.kernels import own
from autopar.ir.nodes import op_name, shape_of
from autopar.ir.recorder import Recorder
from autopar.ir.records import KEY, ONCE, Input, Marked, Origin, amend, attach, set_val, type_of
from autopar.ir.traits import is_view, op_traits
from autopar.ir.types import tensor_type
from autopar.layout import Shape
from autopar.rank import kernels
from autopar.rank.kernels import listed
from autopar.rank.reading import flat_list, plain_list
from autopar.rules.rule import REWRITES
from autopar.trace import collectives, constants, counts, source
from autopar.trace.batch import MemoryUse, strides_like
from autopar.trace.draws import Draws, refuse_generator
from autopar.trace.expert_loops import advice_on_experts
from autopar.trace.functions import replace_tensors
from autopar.trace.grouped import routed_form
from autopar.trace.marks import Mark, pin_of
from autopar.trace.masking import index_by_masks, is_mask, put_by_mask
from autopar.trace.prologue import Slot
from autopar.trace.python.stored import Unkept, expire
from autopar.trace.reads import Reader, refusal
from autopar.trace.regions import Regions

aten = torch.ops.aten
_CONVOLUTIONS = {aten.convolution.default: 2, aten.convolution_backward.default: 3}
"""How many of each one's first arguments are images and filters."""
_PRODUCTS = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.mv.default}
"""Their results are contiguous, whatever their operands are."""
_MEMORY_QUESTIONS = (Tensor.stride, Tensor.is_contiguous, Tensor.storage_offset, Tensor.dim_order)
_LABELS = {aten.nll_loss_forward.default: 1, aten.nll_loss_backward.default: 2}


class Tracer(Recorder):
    """Each real tensor that the step touches gets a placeholder, and a fake tensor that stands in for it."""

    def __init__(
        self,
        graph: ShardedGraph,
        reader: Reader,
        regions: Regions,
        model: Sequence[nn.Module] = (),
        left: Collection[Tensor] = (),
    ) -> None:
        """The fake tensors that an earlier trace has `left` in the user's objects count as real ones."""
        self.reader, self._regions = reader, regions
        self._left = {id(tensor) for tensor in left}
        self.draws = Draws(self._key, self.read)
        own_rewrites: dict[Any, Any] = {
            aten.index.Tensor: self._index,
            aten.index_put.default: self._index_put,
            aten._is_all_true.default: _checked_later,
        }
        super().__init__(graph, REWRITES | self.draws.rewrites() | own_rewrites)
        self.real: dict[fx.Node, Tensor] = {}
        """The user's tensor behind each placeholder of state."""
        self.stand_ins: dict[fx.Node, Tensor] = {}
        self.marks: list[tuple[fx.Node, Mark]] = []
        self.modules: dict[str, nn.Module] = {}
        """Until they are named, an origin's module is a key of this."""
        self._named = {id(module) for root in model for module in root.modules()}
        """The ids of the model's modules. What another module does inside one of them counts as that one's."""
        self.quietly: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
        """Around the recording of an op, which reads none of the user's Python values."""
        self._placeholders: dict[int, fx.Node] = {}
        self._forward_origins: dict[int, Origin] = {}
        self._key_node: fx.Node | None = None
        self._part = 0
        self._inside_others: set[fx.Node] = set()
        """The placeholders whose tensors start in the middle of their memory."""
        self._busy = False
        self._positions = itertools.count(1)
        self.is_backward = False
        """Until this is set, a gradient is one that the loss takes for itself, and so part of the forward pass."""
        self.backward_is_torchs = True
        """Whether no hook or `Function` of the user's takes part in it."""
        self.derived: dict[tuple[Slot, int | None], fx.Node] = {}
        """The placeholders of the results that the prologue computes."""
        self.reads_strides = False
        self.stored_at: dict[int, str] = {}
        """By id: where the step has stored a tensor."""
        self._forgotten: list[Tensor] = []
        self.took_gradient = False
        """Whether the loss has taken such a gradient."""

    def placeholder(
        self, like: Tensor, described: Input | None, rows: int | None = None, shape: Shape | None = None
    ) -> fx.Node:
        """A new input of the graph, and its stand-in. With `rows`, it stands for each run of so many.

        `shape` is that of `like`, with symbols.
        """
        with torch_private.no_modes():
            if like.layout != torch.strided or like.is_nested or like.is_quantized:
                raise TraceError(
                    "sparse, nested and quantized tensors cannot be traced",
                    **({"at": f'the tensor "{described.name}"'} if described else {}),
                    fix="use a dense tensor",
                )
            shape = shape or tuple(like.shape)
            shape = shape if rows is None else (rows, *shape[1:])
            val, needs_grad = tensor_type(shape, like.dtype), like.requires_grad
            is_batch = described is not None and described.role == "batch"
            strides = strides_like(like, shape) if is_batch else None
            if not is_batch and (order := channels_last_format(like)):
                strides = torch.empty(shape, device="meta", memory_format=order).stride()
            is_inside = like.storage_offset() > 0 or rows is not None
        last = next(reversed(self.stand_ins), None)
        with self.graph.fx.inserting_after(last) if last else self.graph.fx.inserting_before():
            node = self.graph.fx.placeholder("input")
        attach(set_val(node, val), Origin(), ONCE, Marked(rows=rows or None), *filter(None, [described]))
        self.stand_ins[node] = self.fake(node, strides)
        if is_inside:
            self._inside_others.add(node)
        with torch_private.no_modes():
            self.stand_ins[node].requires_grad_(needs_grad)
        return node

    def state(self, tensor: Tensor, described: Input | None = None) -> fx.Node:
        """The placeholder of one of the user's tensors."""
        if id(tensor) not in self._placeholders:
            node = self._placeholders[id(tensor)] = self.placeholder(tensor, described)
            self.real[node] = tensor
            self.reader.note_input(node, tensor, self.stand_ins[node])
            with torch_private.no_modes():
                for hook in torch_private.gradient_hooks(tensor):
                    self.stand_ins[node].register_hook(hook)
        return self._placeholders[id(tensor)]

    def reads_batch_memory(self) -> MemoryUse | None:
        """What of the batch's memory the step may depend on: `x.contiguous().mul_(2)` may write `x`.

        Most ops hand on the order of their operand's dims in memory, so that counts for what they make too.
        """
        if self.reads_strides:
            return "strides"
        found: MemoryUse | None = None
        for value in self.used_as_memory:
            while is_view(value) or value.target is aten.clone.default:
                value = value.all_input_nodes[0]
            if value.op == "placeholder" and value not in self.real:
                return "strides"
            if value not in self.real and value.target not in _PRODUCTS:
                found = "order"
        return found

    def watching_strides(self) -> TorchFunctionMode:
        """Notes whether the traced code asks how a tensor lies in memory, which may follow from how the batch does."""
        tracer = self

        class Mode(TorchFunctionMode):
            def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                tracer.reads_strides |= func in _MEMORY_QUESTIONS and not tracer._busy
                return func(*args, **(kwargs or {}))

        return Mode()

    def expire(self) -> None:
        """No fake tensor outlives its trace."""
        self.forget_tensors()
        del self.reader  # It leads to the program, and autograd's hooks hold this tracer where the collector is blind.
        while self._forgotten:
            if isinstance(tensor := self._forgotten.pop(), torch_private.FakeTensor):
                expire(tensor, self.stored_at.get(id(tensor)))

    def forget_tensors(self) -> None:
        self._forgotten += [tensor for tensor, _ in self._aliases.values()]
        super().forget_tensors()
        self._regions = Regions([])  # Its frames hold the step's local variables.

    def has_met(self, tensor: Tensor) -> bool:
        return isinstance(tensor, torch_private.FakeTensor) or id(tensor) in self._placeholders

    def swap(self, item: Any) -> Any:
        """`item` with stand-ins for the real tensors in it."""
        return replace_tensors(item, self._stand_in)

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, Unkept):
            tensor.refuse()
        is_fake = isinstance(tensor, torch_private.FakeTensor) and id(tensor) not in self._left
        if is_fake or torch_private.is_transformed(tensor):
            return tensor
        return self.stand_ins[self.state(tensor)]

    def mark(self, tensor: Tensor, mark: Mark) -> None:
        """Lay out an input, or an activation and its gradient from here on."""
        tensor = self.swap(tensor)
        value = self.read(tensor)
        if self.stand_ins.get(value) is tensor and not any(node is value for node, _ in self.marks):
            self.marks.append((value, mark))
            return
        self._mark_value(tensor, mark, self._locate())
        if tensor.requires_grad and not tensor.is_leaf:
            origin = replace(self.origin, phase="backward")
            tensor.register_hook(lambda grad: None if grad is None else self._mark_value(grad.detach(), mark, origin))

    def _mark_value(self, tensor: Tensor, mark: Mark, origin: Origin) -> Tensor | None:
        value, self.origin = self.read(tensor), origin
        marked = self.graph.add(ops.mark, (value,), type_of(value), origin)
        self.marks.append((marked, mark))
        self.relabel(tensor, marked)
        return None if torch.is_grad_enabled() else tensor

    def alias(self, tensor: Tensor) -> Any:
        if not self.knows(tensor):
            raise TraceError(
                "the step reads a tensor that was made outside this trace and has no values",
                fix="create parameters before parallelize, and do not keep tensors from an earlier trace",
            )
        return super().alias(tensor)

    def dispatch(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._busy:
            return self._dispatch(op, args, kwargs)
        self._busy = True
        try:
            with self.quietly():
                self.origin = self._locate()
                progress.note(f"tracing {self.origin.phase}, op {len(self.graph.fx.nodes)}")
                return self._dispatch(op, args if op is aten.lift_fresh.default else self.swap(args), self.swap(kwargs))
        finally:
            self._busy = False

    def _dispatch(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if collectives.is_collective(op):
            return self._own_collective(op, args, kwargs)
        if op_traits(op).random:
            refuse_generator(op, args, kwargs)
        if op is aten._thnn_fused_lstm_cell.default and all(bias is None for bias in args[3:]):
            with self:  # Torch's meta kernel fails without biases.
                args = (*args[:3], *[args[0].new_zeros(args[0].shape[1])] * 2)
        if (at := _LABELS.get(op)) and args[at].dtype == torch.uint8:
            with self:  # Torch's kernel takes these, but its meta kernel does not.
                args = (*args[:at], args[at].long(), *args[at + 1 :])
        absolute = op is aten.as_strided.default and torch_private.flat_arguments(op, args, kwargs)[3] is not None
        if absolute and self.alias(args[0]).root.first_value in self._inside_others:
            raise TraceError(
                "as_strided has an offset into memory outside its input", fix="pass a clone() of the input"
            )
        if op is aten.index.Tensor and any(map(is_mask, args[1])):
            self._check_readable(op, [index for index in args[1] if is_mask(index)], gives_shape=True)
            with self:
                return index_by_masks(*args)
        if op is aten.masked_select.default:
            self._check_readable(op, args[1], gives_shape=True)
            with self:
                x, mask = torch.broadcast_tensors(*args)
                return index_by_masks(x, [mask])
        if routed := routed_form(op):
            with self:
                return routed(*args, **kwargs)
        if op is aten.bincount.default:
            with self:
                counted = counts.bincount(self.read, self.reader, *args, **kwargs)
            if counted is not NotImplemented:
                return counted
        try:
            return super().dispatch(op, args, kwargs)
        except (torch_private.DATA_DEPENDENT_VALUE, torch_private.DATA_DEPENDENT_SHAPE) as error:
            gives_shape = isinstance(error, torch_private.DATA_DEPENDENT_SHAPE)
        if op_traits(op).random or torch_private.schema(op).is_mutable:
            raise refusal(op, gives_shape, "a random draw" if op_traits(op).random else None)
        self._check_readable(op, (args, kwargs), gives_shape)
        return self._read(op, args, kwargs)

    def listed_values(self, tensor: Tensor, plain: bool = False) -> list[Any]:
        """Its elements in a flat list. Unless `plain`, one that varies between calls may be a symbol."""
        with self.quietly():
            self.origin, tensor = self._locate(), self.swap(tensor)
            self._check_readable(None, tensor, gives_shape=False)
            values: Any = (self.read(tensor),), {}
            return list(
                self.for_torch(self.reader.read(plain_list if plain else flat_list, values, self.origin.source)[2])
            )

    def size_of(self, number: Any) -> Any:
        return self._for_graph(number)

    def _check_readable(self, op: Any, tensors: Any, gives_shape: bool) -> None:
        if cause := self.reader.obstacle(values := self.values(tensors)):
            raise refusal(op, gives_shape, cause, advice_on_experts(values))

    def _read(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of an op that needs its operands' values."""
        slot, result, numbers = self.reader.read(op, self._for_graph(self.values((args, kwargs))), self.origin.source)
        supply, made = iter(numbers), []
        for index, item in enumerate(listed(result)):
            if not isinstance(item, Tensor):
                made.append(self.for_torch(next(supply)))
            elif self.reader.is_fixed(slot):
                made.append(self.constant(item))
            else:
                with torch_private.no_modes():
                    shape = tuple(itertools.islice(supply, item.ndim))
                    like = item.contiguous()
                made.append(self.fake(self._derived(op, (slot, None if item is result else index), like, shape)))
        return type(result)(made) if isinstance(result, tuple | list) else made[0]

    def _derived(self, op: Any, place: tuple[Slot, int | None], like: Tensor, shape: Shape) -> fx.Node:
        if place not in self.derived:
            node = self.placeholder(like, Input(f"{op_name(op)}#{len(self.derived)}", "batch"), shape=shape)
            self.derived[place] = node
            self.reader.derive(node, *place)
            amend(node, Marked, selects=op is aten.nonzero.default)
        return self.derived[place]

    def _own_collective(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def has_constant(sent: Any) -> bool:
            return any(map(constants.is_constant, listed(self.values(sent))))

        collectives.check_idle(op, args, has_constant, self.graph.strategy.sync is not None, self.graph.own_batch)
        if op.namespace == "c10d":  # These work in place, and do nothing to fake tensors.
            return op(*args, **kwargs)
        return self._dispatch(aten.clone.default, args[:1], {})

    def add(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        if op is kernels.on_copies and op_traits(args[0]).random:
            return self._seeded(op, list(args), result)
        if torch_private.schema(op) is not None and op_traits(op).random:
            values = self._seeded(op, torch_private.flat_arguments(op, args, kwargs), listed(result))
            return values[0] if isinstance(result, Tensor) else values
        return super().add(op, args, kwargs, result)

    def record(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
        """Shards and the results of collectives are contiguous, so the graph itself asks for the user's format."""
        images = args[: _CONVOLUTIONS.get(op, 0)]
        if order := next(filter(None, map(channels_last_format, images[-2:])), None):
            ordered = (self.add(aten.contiguous.default, (self.read(x),), {"memory_format": order}, x) for x in images)
            args = (*ordered, *args[len(images) :])
        return super().record(op, args, kwargs, result)

    def is_recomputing(self) -> bool:
        """Whether backward is to repeat the code that is running."""
        return bool(self._regions.current())

    def _seeded(self, op: Any, values: list[Any], result: Any) -> Any:
        """A random op with no rewrite runs whole, from a generator that is seeded alike on every rank."""
        return self.add(kernels.seeded, (op, self.read(self._key()), self.draws.next_number(), *values), {}, result)

    def _locate(self) -> Origin:
        running = torch_private.running_autograd_number()
        if running is not None:
            earlier = self._forward_origins.get(running, self.origin)
            if self.is_backward:
                self.backward_is_torchs &= not source.has_user_code_below(torch.autograd.grad.__code__)
                return replace(earlier, phase="backward")
            self.took_gradient = True
            line, key = earlier.source, earlier.module
        else:
            line, module = source.here(lambda each: id(each) in self._named or pin_of(each) is not None)
            key = "" if module is None else str(id(module))
            if module is not None:
                self.modules[key] = module
        origin = Origin(line, key, region=self._regions.current(), position=next(self._positions))
        self._forward_origins.setdefault(torch_private.latest_autograd_number(), origin)
        return origin

    def begin_part(self, index: int) -> None:
        """An independent microbatch that is traced in its turn draws what it would as a trip of the loop."""
        self._part = index
        self.draws.restart()

    def _key(self) -> Tensor:
        key = self._key_node = self._key_node or self.placeholder(tensor_type((), torch.int64), KEY)
        if not self._part:
            return self.stand_ins[key]
        return self.fake(self.graph.add(torch.ops.aten.add.Tensor, (key, self._part), type_of(key), self.origin))

    def _passing(self, x: Tensor, indices: list[Tensor | None]) -> tuple[list[Tensor | None], list[int]] | None:
        """A full-length `arange` as an index only passes its dim through, so that dim may stay cut.

        Returns the `indices` and `passing` of `index_along`, or None if no index is such an `arange`.
        """
        if any(index is not None and index.dtype not in (torch.int32, torch.int64) for index in indices):
            return None
        passing = [
            0 if index is None else constants.counted_dim(self.read(index), size, self.graph) or 0
            for index, size in zip(indices, shape_of(self.read(x)))
        ]
        counted = [dim for dim in passing if dim]
        if not counted or len(set(counted)) < len(counted):
            return None
        rank = max(index.ndim for index in indices if index is not None)
        kept = [None if dim or index is None else index for index, dim in zip(indices, passing)]
        return kept, [*passing, rank]

    def _index(self, x: Tensor, indices: list[Tensor | None]) -> Any:
        found = self._passing(x, indices)
        return NotImplemented if found is None else own.index_along(x, *found)

    def _index_put(self, x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
        if len(indices) == 1 and indices[0] is not None and indices[0].dtype == torch.bool:
            # The gradient of the values reads the mask anyway.
            reads = bool(values.requires_grad or self.derived) and not self.reader.obstacle(self.read(indices[0]))
            return put_by_mask(x, indices[0], values, accumulate, reads)
        found = self._passing(x, indices)
        return NotImplemented if found is None else own.index_put_along(x, *found, values, accumulate)


def _checked_later(condition: Tensor) -> Tensor:
    """Torch validates arguments, such as a distribution's, by branching on this op. Check them when the step runs."""
    aten._assert_async.msg(condition.all(), f"torch found an invalid argument at {source.here()[0]}")
    return condition.new_ones(())
