// Memory over the step, and the pipeline's timeline.

const MARGIN = 58;
const PARTS = { sweep: "sweep", forward: "forward", backward: "backward", weights: "gradients of weights" };

/** Charts are drawn in pixels, so that their text keeps its size. `redraw` draws again at the present width. */
function chart(name, draw) {
  const element = h("div");
  let width = 0;
  const redraw = () => {
    const [height, ...children] = draw(width - MARGIN);
    show(element, svg("svg", { class: "chart", height, role: "img", "aria-label": name }, children));
  };
  new ResizeObserver(() => width !== (width = element.clientWidth) && requestAnimationFrame(redraw)).observe(element);
  return { element, redraw };
}

const highest = (points) => points.reduce((best, point) => (point.total > best.total ? point : best));

function duration(seconds) {
  const [unit, scale] = [
    ["s", 1],
    ["ms", 1e-3],
    ["µs", 1e-6],
  ].find(([, size]) => seconds >= size) ?? ["ns", 1e-9];
  return seconds ? `${Number((seconds / scale).toPrecision(3))} ${unit}` : "0";
}

/** Round values from 0 up to `end`: multiples of 1, 2 or 5 times a power of 10, of `unit`. */
function ticks(end, most, unit = 1) {
  const power = unit * 10 ** Math.floor(Math.log10(end / unit / most));
  const step = [1, 2, 5, 10].map((times) => times * power).find((each) => end / each <= most);
  return range(Math.floor(end / step) + 1).map((index) => index * step);
}

/** The kinds that last the whole step lie at the bottom of the stack. */
const STACK = {
  weights: "other",
  "optimizer state": "weights",
  gradients: "backward",
  buffers: "update",
  activations: "forward",
};

function memoryPlot(points, width, height) {
  const { limit, limitName, kinds } = DATA.memory;
  const peak = highest(points);
  const showsLimit = limit <= 1.6 * peak.total;
  const [end, top] = [points.at(-1).seconds || 1, 1.12 * Math.max(peak.total, showsLimit ? limit : 4)];
  const [x, y] = [(seconds) => MARGIN + (seconds / end) * width, (count) => height * (1 - count / top)];
  const label = (left, low, anchor, text, kind) =>
    svg("text", { x: left, y: low, "text-anchor": anchor, class: kind }, text);
  const rule = (count, kind) =>
    svg("line", { class: kind, x1: MARGIN, x2: MARGIN + width, y1: y(count), y2: y(count) });
  const order = Object.keys(STACK).map((kind) => kinds.indexOf(kind));
  const area = (name, layer) => {
    const level = (point) => y(sum(order.slice(0, layer + 1).map((index) => point.parts[index])));
    const steps = points.map((point) => `H${x(point.seconds).toFixed(1)}V${level(point).toFixed(1)}`);
    return svg("path", { class: `area ${name}`, d: `M${MARGIN} ${height}${steps.join("")}V${height}Z` });
  };
  const unit = 1024 ** Math.floor(Math.log(top) / Math.log(1024));
  const isLate = peak.seconds > end / 2;
  return [
    ticks(top, 5, unit).map((count) => [
      rule(count, "rule"),
      label(MARGIN - 8, y(count) + 4, "end", count ? bytes(count) : "0"),
    ]),
    ticks(end, Math.max(2, width / 110)).map((seconds) => label(x(seconds), height + 16, "middle", duration(seconds))),
    Object.values(STACK).map(area).reverse(),
    showsLimit && [
      rule(limit, "limit"),
      label(MARGIN + (isLate ? 6 : width - 6), y(limit) - 5, isLate ? "start" : "end", limitName, "strong"),
    ],
    svg("circle", { class: "peak", cx: x(peak.seconds), cy: y(peak.total), r: 3 }),
    label(
      x(peak.seconds) + (isLate ? -7 : 7),
      y(peak.total) - 5,
      isLate ? "end" : "start",
      `peak ${bytes(peak.total)}`,
      "strong",
    ),
  ];
}

/** Each offered rank's points. One outside all modules, as in the loss or the update, has the module before it. */
const TIMELINES = DATA.memory.ranks.map(({ points }) => {
  let last = "";
  return points.map(([seconds, phase, position, parts]) => {
    const module = DATA.memory.modules[position];
    last = module || last;
    const outside = phase === "update" ? "the update" : `${phase} outside the modules${last && `, after ${last}`}`;
    return { seconds, where: module ? `${phase} of ${module}` : outside, parts, total: sum(parts) };
  });
});
const PEAKS = TIMELINES.map(highest);
const FULLEST = PEAKS.indexOf(highest(PEAKS));

function memorySection() {
  const { kinds } = DATA.memory;
  const height = 150;
  let chosen = FULLEST;
  const cursor = svg("line", { class: "cursor", y1: 0, y2: height, visibility: "hidden" });
  const plot = chart("Memory over the step", (width) => [
    height + 20,
    memoryPlot(TIMELINES[chosen], width, height),
    cursor,
  ]);
  const readout = h("div.readout");

  function read(point, when) {
    const parts = Object.entries(STACK).map(([kind, name]) => [
      name,
      `${kind} ${bytes(point.parts[kinds.indexOf(kind)])}`,
    ]);
    const where = `${when}: ${bytes(point.total)}, in ${point.where}`;
    show(readout, legend(parts), h("span.note", where));
  }

  function rest() {
    cursor.setAttribute("visibility", "hidden");
    read(highest(TIMELINES[chosen]), "At the peak");
  }

  plot.element.onmouseleave = rest;
  plot.element.onpointerdown = plot.element.onmousemove = (event) => {
    const [points, box] = [TIMELINES[chosen], plot.element.getBoundingClientRect()];
    const x = Math.max(MARGIN, event.clientX - box.left);
    const seconds = ((x - MARGIN) / (box.width - MARGIN)) * points.at(-1).seconds;
    filled(cursor, { x1: x, x2: x, visibility: "visible" }, []);
    read(points.findLast((point) => point.seconds <= seconds) ?? points[0], `After ${duration(seconds)}`);
  };
  const choose = (index) => {
    chosen = index;
    plot.redraw();
    rest();
  };
  rest();
  const tools = [h("span.note", "predicted"), rankMenu("Rank for memory", chosen, choose)];
  return card("memory", "Memory", tools, plot.element, readout);
}

function pipelineSection() {
  if (!DATA.pipeline) return null;
  const { lanes, stages, bubble } = DATA.pipeline;
  const laneHeight = lanes.length > 8 ? 18 : 26;
  const follow = (microbatch) => {
    for (const bar of element.querySelectorAll(".action")) {
      bar.classList.toggle("faded", microbatch != null && bar.dataset.microbatch !== microbatch);
    }
  };
  const lane = (width) => (actions, coordinate) => {
    const [y, height] = [coordinate * laneHeight, laneHeight - 3];
    const text = (x, anchor, words) =>
      svg("text", { x, y: y + height / 2 + 4, "text-anchor": anchor, class: anchor === "end" ? "" : "strong" }, words);
    const bar = ([part, stage, microbatch, start, end]) => {
      const [x, length] = [MARGIN + start * width, (end - start) * width];
      const later = Math.floor(stage / lanes.length) % 2 ? " later" : "";
      const title = svg("title", {}, `microbatch ${microbatch}: ${PARTS[part]} of stage ${stage}`);
      return [
        svg(
          "rect",
          { class: `action ${part}${later}`, x, y, width: length, height, rx: 3, "data-microbatch": microbatch },
          title,
        ),
        length > 3 + 7 * String(microbatch).length && text(x + length / 2, "middle", microbatch),
      ];
    };
    return [
      text(MARGIN - 8, "end", `pp=${coordinate}`),
      svg("rect", { class: "lane", x: MARGIN, y, width, height, rx: 3 }),
      actions.map(bar),
    ];
  };
  const { element } = chart("The pipeline's timeline", (width) => [lanes.length * laneHeight, lanes.map(lane(width))]);
  element.onmouseover = (event) => follow(event.target.dataset.microbatch);
  element.onmouseleave = () => follow(null);

  const parts = Object.entries(PARTS).filter(([part]) => lanes.flat().some(([own]) => own === part));
  const paler = stages.length > lanes.length ? " A rank's second stage is paler." : "";
  const row = ({ stage, load, weights, held, modules }) =>
    h(
      "tr",
      h("td", stage),
      [load, weights, held].map((text) => h("td.number", text)),
      h("td", h("code", modules)),
    );
  return card(
    "pipeline",
    "Pipeline",
    legend(parts),
    element,
    h(
      "p.note",
      `Bars are numbered by microbatch.${paler} Lengths follow the arithmetic alone. With communication, the busiest stage waits for ${bubble} of the step, which is the summary's bubble.`,
    ),
    lazily("details.more", "Stages", () =>
      table(["stage", "#load", "#weights", "#microbatches held", "modules"], stages.map(row)),
    ),
  );
}
