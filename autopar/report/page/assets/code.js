// Two ranks' code side by side. A step has thousands of lines, so rows are built as the reader nears them.

const ROWS_AT_A_TIME = 200;
const CONTEXT_ROWS = 2;
const COMMUNICATES = /\b(all_reduce|all_gather|reduce_scatter|all_to_all|send|recv|broadcast|ring_attention\w*)(_many)?\(/;

function codeCells(position, lines, other, side) {
  if (position == null) return [h("span.gutter.gap"), h("code.gap")];
  const line = lines[position];
  const kind = line.trimStart().startsWith("#") ? ".comment" : COMMUNICATES.test(line) ? ".call" : "";
  const text = other == null || other === line ? line : marked(line, other);
  return [h("span.gutter", position + 1), h(`code${kind}${other === line ? "" : `.${side}`}`, text)];
}

/** The rows to draw: each is a pair of positions, or {skipped} for a run of those that are left out. */
function keptRows(rows, wanted) {
  const kept = [];
  rows.forEach((row, index) => {
    if (wanted.slice(Math.max(0, index - CONTEXT_ROWS), index + CONTEXT_ROWS + 1).includes(true)) kept.push(row);
    else if (kept.at(-1)?.skipped) kept.at(-1).skipped.push(row);
    else kept.push({ skipped: [row] });
  });
  return kept;
}

/** Whether a position continues the list of a function's arguments, which names every weight. */
function inSignature(lines) {
  const first = lines.findIndex((line) => line.startsWith("def "));
  const last = lines.findIndex((line) => line.endsWith("):"));
  return (position) => position == null || (first < position && position < last);
}

const linesOf = (part) => part.lines.map((at) => DATA.lines[at]);
const kindOf = ({ name }) => name.replace(/_\d+/, "");

/** One half of the view: a position in DATA.ranks, and one among that rank's parts. */
class Side {
  constructor(rank) {
    [this.rank, this.part] = [rank, 0];
  }

  get parts() {
    return DATA.ranks[this.rank].parts;
  }

  /** Go to the part that does the same job as `part`, on this or another rank. */
  follow(part, rank = this.rank) {
    this.rank = rank;
    const named = (name) => this.parts.findIndex((each) => name(each) === name(part));
    this.part = [named((each) => each.name), named(kindOf), 0].find((index) => index >= 0);
  }
}

function codeSection() {
  const sides = [new Side(0), new Side(Math.min(1, DATA.ranks.length - 1))];
  const pane = h("div.diff", { tabindex: 0, role: "group", "aria-label": "The two ranks' code" });
  const status = h("span.muted", { id: "differences" });
  const matches = h("div.matches", { id: "matches", role: "status" });
  const pieces = sides.map(() => h("span"));
  const options = { onlyDifferences: false, search: "" };
  const isMatch = (line) => line?.toLowerCase().includes(options.search) ?? false;
  let [waiting, row] = [[], null];

  function extend() {
    if (pane.scrollHeight - pane.scrollTop > 3 * pane.clientHeight) return;
    pane.append(...waiting.splice(0, ROWS_AT_A_TIME).map(row));
  }

  function drawCode() {
    const [left, right] = sides.map((side) => linesOf(side.parts[side.part]));
    const rows = aligned(left, right);
    const differs = rows.map(([i, j]) => left[i] !== right[j]);
    const has = ([i, j]) => isMatch(left[i]) || isMatch(right[j]);
    const [isLeftInput, isRightInput] = [left, right].map(inSignature);
    const isDull = ([i, j]) => !options.search && isLeftInput(i) && isRightInput(j);
    const wanted = rows.map(
      (each, index) => has(each) && !isDull(each) && (differs[index] || !options.onlyDifferences),
    );
    const count = differs.filter(Boolean).length;
    show(
      status,
      count
        ? `${grouped(count)} of ${counted(rows.length, "line")} differ`
        : `All ${counted(rows.length, "line")} are the same`,
    );
    const unfold = (skipped) => (event) => {
      const rest = skipped.length > ROWS_AT_A_TIME ? [{ skipped: skipped.slice(ROWS_AT_A_TIME) }] : [];
      const shown = [...skipped.slice(0, ROWS_AT_A_TIME), ...rest].map(row);
      keepingFocus(
        () => event.target.replaceWith(...shown),
        () => Object.assign(shown[0], { tabIndex: -1 }),
      );
    };
    row = (each) =>
      each.skipped
        ? h("button.skipped", { onclick: unfold(each.skipped) }, counted(each.skipped.length, "more line"))
        : h(
            `div.row${left[each[0]] === right[each[1]] ? ".same" : ""}${options.search && has(each) ? ".found" : ""}`,
            codeCells(each[0], left, right[each[1]], "left"),
            codeCells(each[1], right, left[each[0]], "right"),
          );
    waiting = keptRows(rows, wanted);
    show(pane, waiting.splice(0, ROWS_AT_A_TIME).map(row)).scrollTop = 0;
  }

  function choosePart(index, part) {
    sides[index].part = part;
    if (index === 0) sides[1].follow(sides[0].parts[part]);
    draw();
  }

  /** The parts in which the search finds something, of both ranks on view. */
  function found() {
    const searched = sides[0].rank === sides[1].rank ? [sides[0]] : sides;
    const inPart = (index) => (part, at) => ({ index, at, part, count: linesOf(part).filter(isMatch).length });
    return searched.flatMap((side, index) => side.parts.map(inPart(index))).filter(({ count }) => count);
  }

  const isOnView = ({ index, at }) => sides[index].part === at;

  function matchList() {
    const button = (hit) =>
      h(
        "button",
        {
          "aria-label": `${hit.part.name} of rank ${DATA.ranks[sides[hit.index].rank].rank}: ${counted(hit.count, "line")}`,
          "aria-pressed": String(isOnView(hit)),
          onclick: () => choosePart(hit.index, hit.at),
        },
        `${hit.part.name} of rank ${DATA.ranks[sides[hit.index].rank].rank}: ${grouped(hit.count)}`,
      );
    const hits = found();
    if (hits.length) return [h("span.muted", "Lines that match"), hits.map(button)];
    const others = DATA.ranks.filter(({ parts }) => parts.some((part) => linesOf(part).some(isMatch)));
    if (!others.length) return "No matches.";
    return `No matches on these two ranks. There are some on rank ${rankList(others.map(({ rank }) => rank))}.`;
  }

  function drawControls() {
    const pieceMenu = (side, index) =>
      menu(
        `${index ? "Right" : "Left"} piece`,
        side.parts.map(({ name }) => name),
        side.part,
        (part) => choosePart(index, part),
      );
    keepingFocus(
      () => {
        sides.forEach((side, index) => show(pieces[index], side.parts.length > 1 && pieceMenu(side, index)));
        show(matches, options.search ? matchList() : null);
      },
      (old) => [...section.querySelectorAll("[aria-label]")].find((each) => each.ariaLabel === old.ariaLabel),
    );
  }

  function draw() {
    drawControls();
    drawCode();
  }

  function find(text) {
    options.search = text.trim().toLowerCase();
    const hits = options.search ? found() : [];
    if (hits.length && !hits.some(isOnView)) choosePart(hits[0].index, hits[0].at);
    else draw();
  }

  const setRank = (side) => (rank) => {
    side.follow(side.parts[side.part], rank);
    drawControls();
    if (row) drawCode();
  };
  const names = DATA.ranks.map(({ rank }) => rankName(rank));
  const heads = h(
    "div.heads",
    h("div", rankMenu("Left rank", 0, setRank(sides[0])), pieces[0]),
    h("div", menu("Right rank", names, sides[1].rank, setRank(sides[1])), pieces[1]),
  );
  pane.addEventListener("scroll", extend);
  new IntersectionObserver((entries) => entries.some((each) => each.isIntersecting) && !row && draw(), {
    rootMargin: "200px",
  }).observe(pane);
  const search = h("input", {
    type: "search",
    placeholder: "Find in the code",
    "aria-label": "Find in the code",
    oninput: (event) => find(event.target.value),
  });
  const only = checkbox("Only differences", false, (checked) => {
    options.onlyDifferences = checked;
    draw();
  });
  const some = `These ${DATA.ranks.length} of the ${COORDINATES.length} ranks stand for the rest. program.graph(rank).code gives any rank's.`;
  const note = DATA.ranks.length < COORDINATES.length && h("p.note", some);
  const section = card("code", "Code", [status, only, search], heads, matches, pane, note);
  drawControls();
  return section;
}
