// Which rank holds which tile of a tensor, beside the mesh in the same colours.

const MOST_TILES = 2048;
const MOST_RANGES = 4;
const MOST_COLUMNS = 16;

/** The stretches of a dim over which no cut changes its owner: {start, stop, owners}, with one owner for each cut. */
function stretches(view, dim) {
  const cuts = view.cuts.filter((cut) => cut.dim === dim);
  const runs = cuts.map(() => 0);
  const ends = cuts.map((cut) => cut.runs[0]?.[1]);
  const found = [];
  for (let start = 0; start < view.shape[dim];) {
    const stop = Math.min(view.shape[dim], ...ends);
    found.push({ start, stop, owners: cuts.map((cut, i) => [cut.axis, cut.runs[runs[i]][0], cut.count]) });
    cuts.forEach((cut, i) => {
      if (ends[i] > stop) return;
      runs[i] = (runs[i] + 1) % cut.runs.length;
      ends[i] += cut.runs[runs[i]][1];
    });
    start = stop;
  }
  return found;
}

/** Ranks that have the same coordinates on the axes that cut a view hold the same shard. */
class Shards {
  constructor(view) {
    this.view = view;
    this.dims = view.shape.map((_, dim) => stretches(view, dim));
    this.holders = Map.groupBy(
      range(COORDINATES.length).filter((rank) => this.holds(rank)),
      (rank) => this.of(rank),
    );
    this.count = product(view.cuts.map((cut) => cut.count));
  }

  holds(rank) {
    return this.view.only.every(([axis, coordinates]) => coordinates.includes(COORDINATES[rank][axis]));
  }

  /** The number of a rank's shard, or of the shard that the rank would have with other coordinates on some axes. */
  of(rank, moved = []) {
    const at = Object.assign([...COORDINATES[rank]], Object.fromEntries(moved));
    return this.view.cuts.reduce((number, { axis, count }) => number * count + (at[axis] % count), 0);
  }

  hue(shard) {
    return String(250 + shard * (this.count <= 12 ? -360 / Math.max(this.count, 4) : 137.5));
  }

  /** For each dim, the stretches that a rank holds. */
  held(rank) {
    return this.dims.map((all) =>
      all.filter(({ owners }) => owners.every(([axis, at, count]) => COORDINATES[rank][axis] % count === at)),
    );
  }

  shape(rank) {
    return this.held(rank).map((own) => own.reduce((sum, { start, stop }) => sum + stop - start, 0));
  }
}

function rankList(ranks) {
  if (ranks.length <= 3) return ranks.join(", ");
  const steps = new Set(ranks.slice(1).map((rank, index) => rank - ranks[index]));
  if (steps.size > 1) return `${ranks[0]}, ${ranks[1]} and ${ranks.length - 2} more`;
  return steps.has(1) ? `${ranks[0]}–${ranks.at(-1)}` : `${ranks[0]}, ${ranks[1]} … ${ranks.at(-1)}`;
}

/** Two dims are drawn, the cut ones first. Any other stays where the chosen rank has it. */
function drawnDims({ shape, cuts }) {
  const isCut = (dim) => cuts.some((cut) => cut.dim === dim);
  const dims = range(shape.length).sort((a, b) => isCut(b) - isCut(a));
  const [rows, columns] = dims.slice(0, 2).sort((a, b) => a - b);
  return shape.length === 1 ? { columns: 0, hidden: [] } : { rows, columns, hidden: dims.slice(2).filter(isCut) };
}

function tileMap(shards, rank, pick) {
  const { view } = shards;
  const { rows, columns, hidden } = drawnDims(view);
  const sides = [rows, columns].map((dim) => shards.dims[dim] ?? [{ start: 0, stop: 1, owners: [] }]);
  while (sides[0].length * sides[1].length > MOST_TILES) {
    const longer = Number(sides[1].length > sides[0].length);
    sides[longer] = sides[longer].slice(0, Math.ceil(sides[longer].length / 2));
  }
  const [height, width] = sides.map((side) => side.at(-1)?.stop ?? 0);
  const percent = (part, all) => `${(100 * part) / all}%`;

  function tile(row, column) {
    const shard = shards.of(rank, [...row.owners, ...column.owners]);
    const holders = shards.holders.get(shard);
    const who = `${holders.length > 1 ? "ranks" : "rank"} ${rankList(holders)}`;
    const where = [
      [rows, row],
      [columns, column],
    ].filter(([dim]) => dim != null);
    return h(
      shards.holds(rank) && shard === shards.of(rank) ? "div.tile.chosen" : "div.tile",
      {
        title: [who, ...where.map(([dim, { start, stop }]) => `dim ${dim}: ${start}:${stop}`)].join("\n"),
        onclick: () => pick(holders[0]),
        style: {
          "--hue": shards.hue(shard),
          top: percent(row.start, height),
          height: percent(row.stop - row.start, height),
          left: percent(column.start, width),
          width: percent(column.stop - column.start, width),
        },
      },
      h("span", who),
    );
  }

  function caption(dim, drawn) {
    if (dim == null) return null;
    const axes = view.cuts.filter((cut) => cut.dim === dim).map((cut) => cut.name);
    const size = drawn < view.shape[dim] ? `the first ${drawn} of ${view.shape[dim]}` : view.shape[dim];
    return `dim ${dim}: ${size}, ${axes.length ? `cut by ${axes.join(" and ")}` : "whole"}`;
  }

  return [
    h(
      "div.map",
      h("span.side", caption(rows, height)),
      h(
        "div.tiles",
        sides[0].map((row) => sides[1].map((column) => tile(row, column))),
      ),
      h("span.foot", caption(columns, width)),
    ),
    hidden.length > 0 && h("p.note", `Along dim ${hidden.join(" and ")}, this is the part that rank ${rank} has.`),
  ];
}

/** One grid for the last two axes that have a size, and a grid for each coordinate of the others. */
function meshMap(shards, chosen, pick) {
  const { names, shape, ranks, crossesHosts } = DATA.mesh;
  const sized = range(names.length).filter((axis) => shape[axis] > 1);
  const [columns, rows, ...outer] = sized.length ? sized.reverse() : [0];
  const cell = (rank) =>
    h(
      "button",
      {
        class: `rank${shards.holds(rank) && product(shards.shape(rank)) ? "" : " without"}${rank === chosen ? " chosen" : ""}`,
        title: rankName(rank),
        "data-rank": rank,
        "aria-pressed": String(rank === chosen),
        tabindex: rank === chosen ? 0 : -1,
        style: { "--hue": shards.hue(shards.of(rank)) },
        onclick: () => pick(rank),
      },
      rank,
    );
  const title = (rank) =>
    outer
      .map((axis) => `${names[axis]}=${COORDINATES[rank][axis]}`)
      .reverse()
      .join(", ");
  const grids = [...Map.groupBy(ranks, title)].map(([name, own]) =>
    h("div", name && h("small", name), h("div.grid", own.map(cell))),
  );
  const axis = (index, arrow) =>
    `${names[index]}=${shape[index]}${arrow} ${crossesHosts[index] ? "between hosts" : "within a host"}`;
  const axes = [
    ...outer.reverse().map((each) => axis(each, "")),
    rows != null && axis(rows, " ↓"),
    axis(columns, " →"),
  ];
  const across = Math.min(shape[columns], MOST_COLUMNS);
  const onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -across, ArrowDown: across }[event.key];
    if (!step || event.altKey) return;
    event.preventDefault();
    pick(ranks[ranks.indexOf(chosen) + step] ?? chosen);
  };
  return [
    h("div.grids", { onkeydown, style: { "--columns": across } }, grids),
    h("span.foot", axes.filter(Boolean).join("  ·  ")),
  ];
}

function holding(tensor, shards, rank) {
  const who = h("b", rankName(rank));
  const host = ` on host ${Math.floor(rank / DATA.mesh.perHost)}`;
  const { stage } = shards.view;
  if (!shards.holds(rank)) return [who, host, " holds none of it", stage == null ? "." : `: it is on stage ${stage}.`];
  const indices = shards.held(rank).map((own, dim) => {
    if (own.length === shards.dims[dim].length) return ":";
    const texts = own.slice(0, MOST_RANGES).map(({ start, stop }) => `${start}:${stop}`);
    return texts.join(" + ") + (own.length > MOST_RANGES ? ` + ${own.length - MOST_RANGES} more` : "") || "0:0";
  });
  const shape = shards.shape(rank);
  return [
    [who, host, " holds ", h("code", `[${indices.join(", ")}]`), ", of shape "],
    [
      h("code", { id: "local-shape" }, `[${shape.join(", ")}]`),
      `: ${bytes(product(shape) * tensor.itemsize)} of ${tensor.dtype}.`,
    ],
    stage != null && ` It is on stage ${stage}.`,
    tensor.apart && " Each replica has values of its own.",
  ];
}

function tilesSection() {
  const all = DATA.tensors.flatMap((group) => group.members.map((member) => ({ ...member, group })));
  if (!all.length) all.push({ name: "no tensors", group: {}, views: [{ shape: [], cuts: [], only: [] }], itemsize: 0 });
  const interest = ({ role, views }) =>
    2 * views[0].cuts.length + (role === "parameter") * (views[0].shape.length > 1 ? 3 : 1);
  const first = all.reduce((best, each, index) => (interest(each) > interest(all[best]) ? index : best), 0);
  const [views, body] = [h("span.segments"), h("div")];
  const picker = menu(
    "Tensor",
    all.map((each) => each.name),
    first,
    (index) => draw(index, 0),
  );
  let redraw;

  /** Until the reader chooses a rank, the first that holds a shard is shown. */
  function draw(index, viewIndex) {
    redraw = () => draw(index, viewIndex);
    keepingFocus(
      () => build(index, viewIndex),
      (old) => (old.matches(".rank") ? body.querySelector(".rank.chosen") : views.children[viewIndex]),
    );
  }

  function build(index, viewIndex) {
    picker.value = index;
    const tensor = all[index];
    const shards = new Shards(tensor.views[viewIndex]);
    const rank = CHOSEN.rank ?? [...shards.holders.values()][0][0];
    const scrolled = body.querySelector(".grids")?.scrollTop;
    const pick = (other) => {
      chooseRank(other);
      body.querySelector(".rank.chosen").focus({ preventScroll: true });
    };
    const segment = ({ title }, at) =>
      h("button", { "aria-pressed": String(at === viewIndex), onclick: () => draw(index, at) }, title);
    const { spec, origin, zero } = tensor.group;
    show(views, tensor.views.length > 1 && tensor.views.map(segment));
    show(
      body,
      h("div.pair", h("div", meshMap(shards, rank, pick)), h("div", tileMap(shards, rank, pick))),
      spec &&
        h(
          "p",
          { id: "holding" },
          holding(tensor, shards, rank),
          h("span.muted", " Spec ", h("code", spec), origin && ` ${origin}`, ".", zero && ` ${zero}.`),
        ),
    );
    const [grids, { offsetTop, offsetHeight }] = [".grids", ".rank.chosen"].map((each) => body.querySelector(each));
    const isInView = scrolled <= offsetTop && offsetTop + offsetHeight <= scrolled + grids.clientHeight;
    grids.scrollTop = isInView ? scrolled : offsetTop - 2 * offsetHeight;
  }

  function row(group) {
    const choose = () => {
      draw(
        all.findIndex((each) => each.group === group),
        0,
      );
      picker.focus({ preventScroll: true });
      picker.closest("section").scrollIntoView();
    };
    const name = h("button.link", { onclick: choose }, group.label);
    return h(
      "tr",
      h("td", name),
      h("td", h("code", group.shape)),
      h("td", h("code", group.spec), group.zero && h("span.muted", ` ${group.zero}`)),
      h("td.muted", group.origin),
    );
  }

  draw(first, 0);
  CHOSEN.listeners.push(() => redraw());
  const list = lazily("details.more", "All tensors, with their specs", () =>
    table(["tensor", "shape", "spec", "origin"], DATA.tensors.map(row)),
  );
  return card("tiles", "Mesh and tiles", [views, picker], body, list);
}
