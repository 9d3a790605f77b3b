// The rank that the reader has chosen. All sections share it.

const CHOSEN = { rank: null, listeners: [] };

function chooseRank(rank) {
  CHOSEN.rank = rank;
  for (const listener of CHOSEN.listeners) listener(rank);
}

/** The position in DATA.ranks of a rank, or else of the one on its stage that shares most coordinates with it. */
function offered(rank) {
  const { names } = DATA.mesh;
  const weight = (axis) => (names[axis] === "pp" ? names.length : 1);
  const likeness = DATA.ranks.map((each) =>
    sum(COORDINATES[each.rank].map((at, axis) => (at === COORDINATES[rank][axis]) * weight(axis))),
  );
  return likeness.indexOf(Math.max(...likeness));
}

/** A menu of DATA.ranks that sets the chosen rank and follows it. `draw` gets each new position. */
function rankMenu(name, first, draw) {
  const names = DATA.ranks.map(({ rank }) => rankName(rank));
  const element = menu(name, names, first, (index) => chooseRank(DATA.ranks[index].rank));
  const note = h("span.note", { hidden: true });
  CHOSEN.listeners.push((rank) => {
    const index = offered(rank);
    element.value = index;
    show(note, `in place of rank ${rank}`).hidden = DATA.ranks[index].rank === rank;
    draw(index);
  });
  return [element, note];
}
