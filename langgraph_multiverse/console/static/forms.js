// Forms that are sent as JSON, and the editor that opens in a value's place.
"use strict";

async function openEditor(button) {
  const place = JSON.parse(button.dataset.edit);
  const found = await post("/api/editor", { place });
  closeEditor();
  const form = one("#editor").content.firstElementChild.cloneNode(true);
  form.dataset.given = JSON.stringify({ place });
  form.classList.toggle("as-json", found.is_json);
  form.elements.text.value = found.text;
  one("code", form).textContent = found.kind;
  button.closest(".editable").after(form);
  form.elements.text.focus({ preventScroll: true });
  form.scrollIntoView({ block: "nearest" });
}

function closeEditor() {
  one("form.editor")?.remove();
}

async function send(form) {
  const button = one("button:not([type=button])", form);
  if (button.disabled) return; // Ctrl+Enter submits a form whose button is disabled.
  const data = { ...JSON.parse(form.dataset.given), ...Object.fromEntries(new FormData(form)) };
  if (form.closest("#redo")) data.step = openStep();
  one(".note", form)?.remove();
  button.disabled = true;
  try {
    const answer = await post(form.dataset.post, data);
    if (answer.url) return location.assign(withToken(answer.url));
    if (!/^https?:\/\//.test(answer.link)) throw new Error(`LangSmith gave no web address, but: ${answer.link}`);
    const link = { className: button.className, href: answer.link, target: "_blank", rel: "noreferrer" };
    button.replaceWith(element("a", { ...link, textContent: answer.text }));
  } catch (error) {
    button.disabled = false;
    if (!one(".actions", form)) throw error;
    one(".actions", form).before(element("div", { className: "note bad text", role: "alert", textContent: error.message }));
  }
}

CLICKS["[data-edit]"] = openEditor;
CLICKS["[data-cancel]"] = closeEditor;

addEventListener("submit", (event) => {
  if (!event.target.dataset.post) return;
  event.preventDefault();
  send(event.target);
});

addEventListener("keydown", (event) => {
  if (event.key === "Escape") closeEditor();
  else if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.target.form?.requestSubmit();
});
