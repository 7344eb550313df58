// Forms that are sent as JSON, and the editor that opens in a value's place.
"use strict";

// An edit is kept, for this tab, until it is sent or cancelled. It opens again when its value is next in view.
const drafts = new Map(); // Those too long for the browser's storage.
const draftKey = (place) => `draft ${JSON.stringify(place)}`;

async function openEditor(button) {
  const place = JSON.parse(button.dataset.edit);
  const found = await post("/api/editor", { place });
  if (!button.isConnected) return;
  one("form.editor")?.remove();
  const form = one("#editor").content.firstElementChild.cloneNode(true);
  form.dataset.given = JSON.stringify({ place });
  form.dataset.draft = draftKey(place);
  form.classList.toggle("as-json", found.is_json);
  form.elements.text.value = drafts.get(form.dataset.draft) ?? sessionStorage[form.dataset.draft] ?? found.text;
  one("code", form).textContent = found.kind;
  button.closest(".editable").after(form);
  for (let fold = form; (fold = fold.parentElement.closest("details")); ) fold.open = true;
  form.elements.text.focus({ preventScroll: true });
  form.scrollIntoView({ block: "nearest" });
}

function dropDraft(form) {
  drafts.delete(form.dataset.draft);
  sessionStorage.removeItem(form.dataset.draft);
}

function closeEditor() {
  const form = one("form.editor");
  if (form) dropDraft(form);
  form?.remove();
}

function reopenDraft() {
  if (one("form.editor") || !(drafts.size || sessionStorage.length)) return;
  const hasDraft = (key) => drafts.has(key) || key in sessionStorage;
  const buttons = [...document.querySelectorAll("[data-edit]")];
  const button = buttons.find(({ dataset }) => hasDraft(draftKey(JSON.parse(dataset.edit))));
  if (button) openEditor(button);
}

addEventListener("input", ({ target }) => {
  const key = target.name === "text" && target.form?.dataset.draft;
  if (!key) return;
  try {
    sessionStorage[key] = target.value;
    drafts.delete(key);
  } catch {
    drafts.set(key, target.value);
  }
});
addEventListener("swapped", reopenDraft);
addEventListener("DOMContentLoaded", reopenDraft);

async function send(form) {
  const button = one("button:not([type=button])", form);
  if (button.disabled) return; // Ctrl+Enter submits a form whose button is disabled.
  const data = { ...JSON.parse(form.dataset.given), ...Object.fromEntries(new FormData(form)) };
  if (form.closest("#redo")) data.step = openStep();
  one(".note", form)?.remove();
  button.disabled = true;
  const spinner = element("i", { className: "spinner" });
  button.prepend(spinner);
  try {
    const answer = await post(form.dataset.post, data);
    dropDraft(form);
    if (answer.reload) return location.replace(withToken(location));
    if (answer.url) return location.assign(withToken(answer.url));
    const link = { className: button.className, href: answer.link, target: "_blank", rel: "noreferrer" };
    button.replaceWith(element("a", { ...link, textContent: answer.text }));
  } catch (error) {
    button.disabled = false;
    spinner.remove();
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
