// A form with `data-renews` is sent without leaving the page, so a refusal loses nothing that was typed.
// The answer replaces the element around the form that this selector names. With no selector, the answer is opened.

const SETTLING_MS = 400; // Nobody reads an item this fast, so an earlier press is the second half of a double tap.

function complain(form, text) {
  const place = form.querySelector(".problem") ?? document.querySelector(".problem");
  place.textContent = text;
  place.scrollIntoView({ block: "nearest" });
}

async function send(form, submitter) {
  const reply = await fetch(form.action, { method: "POST", body: new URLSearchParams(new FormData(form, submitter)) });
  const page = new DOMParser().parseFromString(await reply.text(), "text/html");
  if (!reply.ok) return complain(form, (page.querySelector("[role=alert]") ?? page.body).textContent);
  if (!form.dataset.renews) return location.assign(reply.url);
  const old = form.closest(form.dataset.renews);
  const renewed = page.getElementById(old.id);
  old.replaceWith(renewed);
  if (!renewed.matches("main")) return renewed.querySelector("summary").focus();
  scrollTo(0, 0);
  focusFirst();
  history.replaceState(null, "", reply.redirected ? reply.url : location.href);
  await new Promise((done) => setTimeout(done, SETTLING_MS));
}

function focusFirst() {
  document.querySelector("[data-focus]")?.focus({ preventScroll: true });
}

// It listens on the window, after keys.js, which cancels a press while the page is busy.
addEventListener("submit", async (event) => {
  const form = event.target;
  if (event.defaultPrevented) return;
  form.querySelector("[data-waits]")?.removeAttribute("hidden");
  if (!("renews" in form.dataset)) return;
  event.preventDefault();
  try {
    await send(form, event.submitter);
  } catch {
    complain(form, "This was not saved, because the viewer does not answer. Start it again, and open its new address.");
  } finally {
    document.body.ariaBusy = null;
  }
});
focusFirst();
