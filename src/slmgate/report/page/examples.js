// Lists, searches and filters a decision's changed examples. The address holds the filter and the search.

const ROW_KEYS = ["task", "metric", "slice"];
const PAGE_SIZE = 20;
const MOST_PRINTED = 500;
const blank = byId("cards").firstElementChild;
const deck = unpack(byId("deck").textContent);
const selectors = [...document.querySelectorAll("[data-slice]")];
// In the viewer, each task has a page on which an example is shown whole and can be corrected.
const pages = new Map(Object.entries(JSON.parse(byId("cards").dataset.pages)));
let row = null;
let matches = [];

function unpack(base64) {
  const binary = atob(base64);
  const bytes = new Uint8Array(binary.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = binary.charCodeAt(at);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function searchable(card) {
  const replies = [card.baseline, card.candidate].flatMap((reply) => [reply.parts.join(""), reply.remark]);
  return (card.folded ??= fold([card.id, card.task, card.input, card.expected, ...card.slices, ...replies].join("\n")));
}

// Under the filter of a metric's row, worse and better are those of that metric.
function directionOf(card) {
  if (!row || !Object.hasOwn(card.losses, row.metric)) return card.direction;
  return card.losses[row.metric] ? "worse" : "better";
}

// A class, or a metric such as macro-F1, has no value for one example. It leads to the examples that moved it.
function inRow(cards) {
  const source = selectors.find(isSelected)?.dataset ?? {};
  const own = cards.filter((card) => row.task === "all tasks" || card.task === row.task);
  const inSlice = own.filter((card) => row.slice === "overall" || card.slices.includes(row.slice));
  if ("class" in source) return inSlice.filter((card) => card.classes.includes(source.class));
  const hasMetric = (card) => Object.hasOwn(card.losses, row.metric);
  return "moved" in source && !own.some(hasMetric) ? inSlice : inSlice.filter(hasMetric);
}

const isSelected = (source) => ROW_KEYS.every((key) => source.dataset[key] === row?.[key]);

function fillReply(box, reply, tag) {
  box.querySelector(".score").textContent = reply.score;
  const parts = reply.parts.map((part, at) => (at % 2 ? element(tag, part) : part));
  box.querySelector("pre").replaceChildren(...parts.filter(Boolean));
  box.querySelector(".remark").textContent = reply.remark;
}

function draw(card) {
  const article = blank.cloneNode(true);
  const part = (name) => article.querySelector(`.${name}`);
  article.className = `example ${directionOf(card)}`;
  part("direction").textContent = directionOf(card);
  for (const name of ["id", "task", "input", "expected"]) part(name).textContent = card[name];
  const images = card.images.map((src) => Object.assign(new Image(), { src, alt: "An image of the input" }));
  part("images").replaceChildren(...images);
  part("tags").replaceChildren(...card.slices.map((name) => element("span", name, "tag")));
  fillReply(part("baseline"), card.baseline, "del");
  fillReply(part("candidate"), card.candidate, "ins");
  if (pages.has(card.task)) {
    const href = `${pages.get(card.task)}&${new URLSearchParams({ example: card.id })}#examples`;
    part("tags").after(Object.assign(element("a", "Open", "link"), { href }));
  }
  markHits(article, wordsOf(byId("search").value));
  return article;
}

function showUpTo(count) {
  const added = matches.slice(byId("cards").childElementCount, count).map(draw);
  byId("cards").append(...added);
  foldLongTexts(added);
  const shown = byId("cards").childElementCount;
  byId("next").hidden = shown >= matches.length;
  byId("rest").textContent = byId("next").hidden ? "" : `These are the first ${counted(shown)} of ${counted(matches.length)} examples.`;
}

async function refresh() {
  const cards = await deck;
  const words = wordsOf(byId("search").value);
  const direction = byId("direction").value;
  matches = (row ? inRow(cards) : cards).filter(
    (card) => (!direction || directionOf(card) === direction) && words.every((word) => searchable(card).includes(word)),
  );
  if (words.length) matches = exactFirst(matches, (card) => card.id, byId("search").value);
  for (const source of selectors) source.ariaCurrent = isSelected(source) ? "true" : null;
  byId("filter").hidden = !row;
  byId("filter").textContent = row ? [row.task, row.metric, row.slice].join(" · ") : "";
  byId("count").textContent = `${counted(matches.length)} of ${counted(cards.length)}`;
  byId("cards").replaceChildren();
  showUpTo(PAGE_SIZE);
}

function address() {
  const state = Object.entries({ ...row, search: byId("search").value, direction: byId("direction").value });
  return `#${new URLSearchParams(state.filter(([, value]) => value))}`;
}

function goToExamples() {
  byId("examples").classList.add("narrowed");
  byId("examples").focus({ preventScroll: true });
  byId("examples").scrollIntoView();
}

// Shows what the address says. After Back, the row that was selected has the focus again.
async function followAddress() {
  const state = new URLSearchParams(location.hash.slice(1));
  row = state.has("slice") ? Object.fromEntries(ROW_KEYS.map((key) => [key, state.get(key) ?? ""])) : null;
  for (const name of ["search", "direction"]) byId(name).value = state.get(name) ?? "";
  await refresh();
  if (history.state) {
    selectors[history.state.selector].focus({ preventScroll: true });
    scrollTo(0, history.state.scrollY);
  } else if (address() !== "#") goToExamples();
}

async function select(source) {
  history.replaceState({ selector: selectors.indexOf(source), scrollY }, "");
  row = Object.fromEntries(ROW_KEYS.map((key) => [key, source.dataset[key]]));
  byId("search").value = byId("direction").value = "";
  history.pushState(null, "", address());
  await refresh();
  goToExamples();
}

async function narrow() {
  history.replaceState(null, "", address());
  await refresh();
  scrollToFirst(byId("examples"));
}

for (const source of selectors) source.addEventListener("click", () => select(source));
byId("filter").addEventListener("click", () => {
  row = null;
  byId("search").focus();
  narrow();
});
byId("search").addEventListener("input", narrow);
byId("direction").addEventListener("change", narrow);
byId("next").addEventListener("click", () => showUpTo(byId("cards").childElementCount + PAGE_SIZE));
addEventListener("popstate", followAddress);
addEventListener("beforeprint", () => showUpTo(MOST_PRINTED));
document.querySelector(".controls").hidden = false;
followAddress();
