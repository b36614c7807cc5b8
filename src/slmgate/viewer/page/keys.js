"use strict";

// The keyboard. An element with `data-key` is pressed, or gets the focus, when that key is typed outside a text field.

addEventListener("keydown", (event) => {
  const typing = event.target.matches("textarea, select, input:not([type=checkbox])");
  if (typing && event.key === "Escape") event.target.blur();
  if (event.target.matches("textarea") && event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.target.form.requestSubmit();
  }
  // A key that is held down must not label the items that follow.
  if (typing || event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  const key = event.key.toLowerCase();
  const target = [...document.querySelectorAll("[data-key]")].find((one) => one.dataset.key === key);
  if (target) {
    event.preventDefault();
    if (target.matches("input, textarea")) target.focus();
    else target.click();
  } else if (key === "j" || key === "k") {
    const examples = [...document.querySelectorAll(".example:not([hidden])")];
    const next = examples[examples.indexOf(event.target.closest(".example")) + (key === "j" ? 1 : -1)];
    if (next) Object.assign(next, { tabIndex: -1 }).focus({ preventScroll: true });
    next?.scrollIntoView();
  }
});

// A filter applies as soon as it is chosen, and has the focus again on the page that follows.
for (const control of document.querySelectorAll("form[action] :is(select, .applies)")) {
  control.addEventListener("change", () => {
    sessionStorage.setItem("focus", control.name);
    control.form.requestSubmit();
  });
  if (sessionStorage.getItem("focus") === control.name) {
    sessionStorage.removeItem("focus");
    addEventListener("load", () => setTimeout(() => control.focus({ preventScroll: true })));
  }
}

// Back may bring a page as it was left, with the filter that led away from it. The list is that of the page's own.
addEventListener("pageshow", () => {
  for (const control of document.querySelectorAll("form[action]:not([method=post]) :is(select, .applies, #search)")) {
    if (control.options) control.value = control.querySelector("[selected]")?.value ?? "";
    else if (control.type === "checkbox") control.checked = control.defaultChecked;
    else control.value = control.defaultValue;
  }
});

// A second press while a form is on its way would record the same thing twice.
addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  if (document.body.ariaBusy) event.preventDefault();
  document.body.ariaBusy = "true";
});
addEventListener("pageshow", (event) => event.persisted && (document.body.ariaBusy = null));

function enableByPicks() {
  const picked = document.querySelectorAll("[name=run]:checked").length;
  for (const button of document.querySelectorAll("[data-picks]")) {
    const [least, most] = button.dataset.picks.split(" ").map(Number);
    button.disabled = picked < least || picked > most;
  }
}
addEventListener("change", enableByPicks);
addEventListener("pageshow", enableByPicks);
document.getElementById("back")?.addEventListener("click", () => history.back());
