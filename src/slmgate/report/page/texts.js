// What every list of examples shares: searching, marking the hits, and folding long texts.
// Users' and models' text reaches the page only as text nodes.
"use strict";

const byId = (id) => document.getElementById(id);
// Arabic is written with or without its vowel marks, and with several forms of alef. The viewer's server folds alike.
const VOWEL_MARKS = "[\\u0640\\u064b-\\u065f\\u0670]";
const ALEFS = "[\\u0622\\u0623\\u0625\\u0627\\u0671]";
const [vowelMarks, alefs] = [VOWEL_MARKS, ALEFS].map((letters) => new RegExp(letters, "g"));
const fold = (text) => text.normalize("NFKC").toLowerCase().replace(vowelMarks, "").replace(alefs, "\u0627");
const wordsOf = (text) => fold(text).split(/\s+/).filter(Boolean);
const counted = (n) => n.toLocaleString("en");

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function exactFirst(items, idOf, search) {
  const wanted = fold(search.trim());
  const { true: exact = [], false: others = [] } = Object.groupBy(items, (item) => fold(idOf(item)) === wanted);
  return [...exact, ...others];
}

function patternOf(word) {
  const letters = [...word].map((letter) => letter.replace(/[\\^$.*+?()[\]{}|/]/, "\\$&").replace("\u0627", ALEFS));
  return letters.map((letter) => `${letter}${VOWEL_MARKS}*`).join("");
}

function markHits(card, words) {
  for (const old of card.querySelectorAll("mark")) old.replaceWith(...old.childNodes);
  if (!words.length) return;
  const hit = new RegExp(words.map(patternOf).join("|"), "giu");
  for (const box of card.querySelectorAll("pre, .id, .task, .tag, .remark")) {
    // A hit may span several nodes, where a difference is marked inside it.
    const spans = [...box.textContent.matchAll(hit)].map((found) => [found.index, found.index + found[0].length]);
    const walker = document.createTreeWalker(box, NodeFilter.SHOW_TEXT);
    const nodes = [];
    while (walker.nextNode()) nodes.push(walker.currentNode);
    let start = 0;
    for (const node of nodes) {
      const end = start + node.length;
      for (const [from, to] of spans.filter(([from, to]) => from < end && to > start).reverse()) {
        const range = new Range();
        range.setStart(node, Math.max(from, start) - start);
        range.setEnd(node, Math.min(to, end) - start);
        range.surroundContents(document.createElement("mark"));
      }
      start = end;
    }
  }
}

// A long text opens at its first hit or difference. A prompt opens at its end, where the question is.
function foldLongTexts(cards) {
  const texts = cards.flatMap((card) => [...card.querySelectorAll("pre")]);
  for (const card of cards) for (const old of card.querySelectorAll(".expand")) old.remove();
  for (const text of texts) text.classList.add("clamped");
  for (const text of texts.filter((text) => text.scrollHeight > text.clientHeight + 1)) {
    const point = text.querySelector("mark") ?? text.querySelector("del, ins");
    text.scrollTop = point ? point.offsetTop - text.clientHeight / 3 : text.matches(".input") ? text.scrollHeight : 0;
    const button = Object.assign(element("button", "Show the whole text", "link expand"), { type: "button" });
    button.addEventListener("click", () => {
      button.textContent = text.classList.toggle("clamped") ? "Show the whole text" : "Show less";
    });
    text.after(button);
  }
}

// After a new search, the first result belongs in view.
function scrollToFirst(section) {
  section.classList.add("narrowed");
  if (section.getBoundingClientRect().top < 0) section.scrollIntoView();
}

addEventListener("beforeprint", () => {
  for (const folded of document.querySelectorAll("details.more")) folded.open = true;
});
