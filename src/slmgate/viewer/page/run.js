// A run's examples. The viewer filters them on its server; a run that was saved as a file filters them here.

const filters = byId("filters");
const cards = [...document.querySelectorAll(".example")];

function dress(shown) {
  for (const card of shown) markHits(card, wordsOf(byId("search").value));
  foldLongTexts(shown);
}

function filterFile() {
  const { search, grade, slice, failure } = Object.fromEntries(new FormData(filters));
  for (const card of cards) {
    card.folded ??= fold([...card.querySelectorAll("pre, .id, .tag, .remark")].map((box) => box.textContent).join("\n"));
    card.hidden = !(
      (!grade || card.dataset.grade === grade || (grade === "not right" && card.dataset.grade !== "right")) &&
      (!slice || [...card.querySelectorAll("[data-name]")].some((tag) => tag.dataset.name === slice)) &&
      (!failure || card.dataset.failure === failure) &&
      wordsOf(search).every((word) => card.folded.includes(word))
    );
  }
  const shown = exactFirst(cards.filter((card) => !card.hidden), (card) => card.querySelector(".id").textContent, search);
  byId("cards").prepend(...shown);
  byId("count").textContent = `${counted(shown.length)} of ${counted(cards.length)}`;
  dress(shown);
}

if (filters.hidden) {
  filters.hidden = false;
  for (const [name, value] of new URLSearchParams(location.hash.slice(1))) {
    if (filters.elements[name]) filters.elements[name].value = value;
  }
  filters.addEventListener("submit", (event) => event.preventDefault());
  filters.addEventListener("input", () => {
    history.replaceState(null, "", `#${new URLSearchParams([...new FormData(filters)].filter(([, value]) => value))}`);
    filterFile();
    scrollToFirst(byId("examples"));
  });
  filterFile();
} else dress(cards);
