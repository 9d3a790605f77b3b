// A rank's collectives, as a table that can be sorted.

/** Each column's title, and what it sorts by. Numbers start with the largest. */
const COLUMNS = [
  ["phase", (group) => PHASES.indexOf(group.phase)],
  ["collective", (group) => group.call],
  ["#calls", (group) => group.count],
  ["#each", (group) => group.largest],
  ["#in all", (group) => group.total],
  ["why", (group) => `${group.module} ${group.reason}`],
  ["line", (group) => DATA.sources[group.source]?.place ?? ""],
];

function collectiveRow(group) {
  const noLine = group.isBucket ? "a bucket serves many lines" : "the plan adds it, not a line";
  const line =
    group.source == null
      ? h("span.muted", noLine)
      : [sourceLink(group.source), h("br"), sourceText(group.source)];
  return h(
    "tr",
    h("td", h("span", { class: `phase ${group.phase}` }, group.phase)),
    h("td", h("span.chip.call", group.call)),
    [group.count, group.each, bytes(group.total)].map((text, index) =>
      h("td.number", { "data-unit": COLUMNS[2 + index][0].slice(1) }, text),
    ),
    h("td.wide", group.module && [h("code", group.module), h("br")], h("span.muted", group.reason)),
    h("td.wide", line),
  );
}

/** The largest call of any offered rank: in a pipeline, each stage has other collectives. */
function largestCall() {
  const all = DATA.ranks.flatMap(({ rank, collectives }) => collectives.map((group) => ({ rank, ...group })));
  if (!all.length) return null;
  const { rank, call, largest, phase, reason } = all.reduce((best, each) => (each.largest > best.largest ? each : best));
  return h(
    "p.note",
    { id: "largest" },
    `The largest call is ${call} of ${bytes(largest)}, in ${phase} on `,
    h("button.link", { onclick: () => chooseRank(rank) }, rankName(rank)),
    `: ${reason}.`,
  );
}

function collectivesSection() {
  const [body, rows] = [h("div.scroll"), h("tbody")];
  let [shown, column, descends] = [0, 4, true];
  const headers = COLUMNS.map(([title], index) => {
    const isNumber = title.startsWith("#");
    const sort = () => {
      [column, descends] = [index, index === column ? !descends : isNumber];
      draw();
    };
    return h(isNumber ? "th.number" : "th", h("button.sort", { onclick: sort }, title.replace("#", "")));
  });
  const [whole, none] = [h("table.cards", h("thead", h("tr", headers)), rows), h("p.muted", "No collectives.")];

  function draw(index = shown) {
    shown = index;
    const key = COLUMNS[column][1];
    const order = (a, b) => (typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : a - b);
    const groups = DATA.ranks[shown].collectives.toSorted((a, b) => order(key(a), key(b)) * (descends ? -1 : 1));
    headers.forEach((header, at) => (header.ariaSort = at === column ? (descends ? "descending" : "ascending") : null));
    show(rows, groups.map(collectiveRow));
    [whole.hidden, none.hidden] = [!groups.length, groups.length > 0];
  }

  draw();
  return card("collectives", "Collectives", rankMenu("Rank", 0, draw), largestCall(), show(body, whole, none));
}
