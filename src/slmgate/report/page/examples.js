// Lists, searches and filters the changed examples. Their text reaches the page only as text nodes.
"use strict";

const PAGE_SIZE = 20;
const byId = (id) => document.getElementById(id);
const blank = byId("cards").firstElementChild;
const deck = unpack(byId("deck").textContent);
let row = null;
let matches = [];

function unpack(base64) {
  const binary = atob(base64);
  const bytes = new Uint8Array(binary.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = binary.charCodeAt(at);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

const fold = (text) => text.normalize("NFKC").toLowerCase();

function searchable(card) {
  const replies = [card.baseline, card.candidate].flatMap((reply) => [reply.parts.join(""), reply.remark]);
  return (card.folded ??= fold([card.id, card.input, card.expected, ...card.slices, ...replies].join("\n")));
}

// Under a row's filter, worse and better are those of the row's metric.
const isWorse = (card) => (row ? card.losses[row.metric] : card.worse);

function inRow(card) {
  const inSlice = row.slice === "overall" || card.slices.includes(row.slice);
  return card.task === row.task && inSlice && Object.hasOwn(card.losses, row.metric);
}

function fillReply(box, reply, tag) {
  box.querySelector(".score").textContent = reply.score;
  box.querySelector("pre").replaceChildren(...reply.parts.map((part, at) => (at % 2 ? element(tag, part) : part)));
  box.querySelector(".remark").textContent = reply.remark;
}

function draw(card) {
  const article = blank.cloneNode(true);
  const part = (name) => article.querySelector(`.${name}`);
  article.className = `example ${isWorse(card) ? "regressed" : "improved"}`;
  part("direction").textContent = isWorse(card) ? "worse" : "better";
  for (const name of ["id", "task", "input", "expected"]) part(name).textContent = card[name];
  part("tags").replaceChildren(...card.slices.map((name) => element("span", name, "tag")));
  fillReply(part("baseline"), card.baseline, "del");
  fillReply(part("candidate"), card.candidate, "ins");
  return article;
}

function showNext() {
  const shown = byId("cards").childElementCount;
  byId("cards").append(...matches.slice(shown, shown + PAGE_SIZE).map(draw));
  byId("next").hidden = shown + PAGE_SIZE >= matches.length;
}

async function refresh() {
  const cards = await deck;
  const words = fold(byId("search").value).split(/\s+/).filter(Boolean);
  const direction = byId("direction").value;
  matches = cards.filter(
    (card) =>
      (!row || inRow(card)) &&
      (!direction || isWorse(card) === (direction === "worse")) &&
      words.every((word) => searchable(card).includes(word)),
  );
  byId("filter").hidden = !row;
  byId("filter").textContent = row ? [row.task, row.metric, row.slice].join(" · ") : "";
  byId("count").textContent = `${matches.length.toLocaleString("en")} of ${cards.length.toLocaleString("en")}`;
  byId("cards").replaceChildren();
  showNext();
}

async function select(source) {
  row = source && { ...source.dataset };
  document.querySelector("[aria-current]")?.removeAttribute("aria-current");
  source?.setAttribute("aria-current", "true");
  if (source) byId("search").value = byId("direction").value = "";
  await refresh();
  // A fragment moves the keyboard's focus along, and lets Back return to the row.
  if (source) location.assign("#examples");
}

document.addEventListener("click", (event) => {
  const source = event.target.closest("[data-slice]");
  if (source) select(source);
});
byId("filter").addEventListener("click", () => select(null));
byId("search").addEventListener("input", refresh);
byId("direction").addEventListener("change", refresh);
byId("next").addEventListener("click", showNext);
document.querySelector(".controls").hidden = false;
refresh();
