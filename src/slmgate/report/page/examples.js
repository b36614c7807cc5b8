// Lists, searches and filters a decision's changed examples. The address holds the filter and the search.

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
const directionOf = (card) => (row ? (card.losses[row.metric] ? "worse" : "better") : card.direction);

function inRow(card) {
  const inSlice = row.slice === "overall" || card.slices.includes(row.slice);
  return (!row.task || card.task === row.task) && inSlice && Object.hasOwn(card.losses, row.metric);
}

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
  part("tags").replaceChildren(...card.slices.map((name) => element("span", name, "tag")));
  fillReply(part("baseline"), card.baseline, "del");
  fillReply(part("candidate"), card.candidate, "ins");
  if (pages.has(card.task)) {
    const href = `${pages.get(card.task)}&${new URLSearchParams({ example: card.id })}`;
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
  matches = cards.filter(
    (card) =>
      (!row || inRow(card)) &&
      (!direction || directionOf(card) === direction) &&
      words.every((word) => searchable(card).includes(word)),
  );
  for (const source of selectors) {
    source.ariaCurrent = row && ["task", "metric", "slice"].every((key) => source.dataset[key] === row[key]) ? "true" : null;
  }
  byId("filter").hidden = !row;
  byId("filter").textContent = row ? [row.task || "all tasks", row.metric, row.slice].join(" · ") : "";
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
  row = state.has("slice") ? Object.fromEntries(["task", "metric", "slice"].map((key) => [key, state.get(key) ?? ""])) : null;
  for (const name of ["search", "direction"]) byId(name).value = state.get(name) ?? "";
  await refresh();
  if (history.state) {
    selectors[history.state.selector].focus({ preventScroll: true });
    scrollTo(0, history.state.scrollY);
  } else if (address() !== "#") goToExamples();
}

async function select(source) {
  history.replaceState({ selector: selectors.indexOf(source), scrollY }, "");
  row = { ...source.dataset };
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
