// Sends a label and shows the next item without loading the page again, which would take several times as long.

function showItem() {
  foldLongTexts([...document.querySelectorAll(".example")]);
  document.querySelector("[data-focus]")?.focus();
}

// It listens on the window, after keys.js, which cancels a second press.
addEventListener("submit", async (event) => {
  const form = event.target;
  if (event.defaultPrevented || !form.matches("#answer, #undo")) return;
  event.preventDefault();
  const body = new URLSearchParams(new FormData(form, event.submitter));
  try {
    const reply = await fetch(form.action, { method: "POST", body });
    const page = new DOMParser().parseFromString(await reply.text(), "text/html");
    if (reply.ok) {
      document.querySelector("main").replaceWith(page.querySelector("main"));
      scrollTo(0, 0);
      showItem();
      history.replaceState(null, "", reply.url);
    } else byId("problem").textContent = (page.querySelector("[role=alert]") ?? page.body).textContent;
  } catch {
    byId("problem").textContent = "This label was not saved, because the viewer does not answer. Start it again.";
  } finally {
    document.body.ariaBusy = null;
  }
});
showItem();
