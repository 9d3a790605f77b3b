// The top of the page: the mesh, the strategy and the estimate.

function summarySection() {
  const { mesh, facts, figures, note, experts, warnings } = DATA.summary;
  document.title = `autopar plan: ${mesh}`;
  const peak = `on rank ${DATA.ranks[FULLEST].rank}, in ${PEAKS[FULLEST].where}`;
  const figure = ({ title, value, detail, alarm, isPeak }) =>
    h(
      alarm ? "div.figure.alarm" : "div.figure",
      [h("span", title), h("b", value), h("small", detail)],
      isPeak && h("small", { id: "peak" }, peak),
    );
  return h(
    "section",
    { id: "summary", "data-title": "Summary" },
    h(
      "div.title",
      h("h1", mesh),
      facts.map((fact) => h("span.chip", fact)),
    ),
    h("div.figures", figures.map(figure)),
    h("p.note", note),
    experts && h("p.note", { id: "experts" }, experts),
    warnings.map((text) => h("p.note.alarm", text)),
  );
}
