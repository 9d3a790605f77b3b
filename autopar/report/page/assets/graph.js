// The graph by module.

const PHASES = ["forward", "recompute", "backward", "update"];

function opRow(op) {
  const results = op.results && `${op.results} = `;
  const call = h("code", results, h(op.reason ? "b.call" : "b", op.call), `(${op.operands})`);
  const row = [
    h("span", { class: `phase ${op.phase}` }, op.phase),
    call,
    h("code.muted", op.type),
    h("span", sourceLink(op.source)),
  ];
  return op.reason ? h("div.op.collective", row, h("div.why", op.reason, sourceText(op.source))) : h("div.op", row);
}

function stageList(stages) {
  const isRun = stages.length > 2 && stages.at(-1) - stages[0] < stages.length;
  return `${stages.length > 1 ? "stages" : "stage"} ${isRun ? `${stages[0]} to ${stages.at(-1)}` : stages.join(", ")}`;
}

/** A folded module shows the ops of its first layer. */
function moduleRow(module, filter, open) {
  const { name, copies, count, calls, stages } = module;
  const summary = [
    h("code.name", name),
    copies > 1 && h("span.chip.copies", `× ${copies}`),
    h("span.muted", counted(count, "op") + (copies > 1 ? " each" : "")),
    stages.length > 0 && h("span.muted.stages", stageList(stages)),
    Object.entries(calls).map(([call, times]) => h("span.chip.call", `${times} × ${call}`)),
  ];
  const build = () => {
    const children = module.children.filter(filter.module);
    const ops = module.ops.filter(filter.op).sort((a, b) => PHASES.indexOf(a.phase) - PHASES.indexOf(b.phase));
    const largest = children.reduce(
      (best, each) => (each.count * each.copies > best.count * best.copies ? each : best),
      children[0],
    );
    const opens = (child) =>
      open && (filter.opensAll || (child === largest && copies === 1 && child.children.length > 0));
    const rows = () => ops.map(opRow);
    const own = children.length && !filter.opensAll && ops.length > 0;
    return [
      children.map((child) => moduleRow(child, filter, opens(child))),
      own ? lazily("details.module", ownSummary(ops), rows) : rows(),
    ];
  };
  return lazily("details.module", summary, build, open);
}

function ownSummary(ops) {
  const calls = Map.groupBy(
    ops.filter((op) => op.reason),
    (op) => op.call,
  );
  const chips = [...calls].map(([call, each]) => h("span.chip.call", `${each.length} × ${call}`));
  return [h("span.muted", `${counted(ops.length, "op")} of its own`), chips];
}

function graphSection() {
  const body = h("div.tree");
  const everything = { module: () => true, op: () => true, opensAll: false };
  const collectives = { module: (each) => Object.keys(each.calls).length > 0, op: (op) => op.reason, opensAll: true };
  const draw = (filter) => {
    const roots = DATA.modules.filter(filter.module).map((root, index) => moduleRow(root, filter, index === 0));
    show(body, roots.length ? roots : h("p.muted", "No collectives."));
  };
  draw(everything);
  const note = h(
    "p.note",
    "One graph for all ranks, on whole shapes: 8@dp is a dim of 8 that dp cuts, and sum@tp is a sum that is still partial.",
  );
  return card(
    "graph",
    "Graph",
    checkbox("Only collectives", false, (only) => draw(only ? collectives : everything)),
    note,
    body,
  );
}
