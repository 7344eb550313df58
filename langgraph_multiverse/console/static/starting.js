// The form that starts an analysis, whose preflight follows its fields, and the page that ends a repair.
"use strict";

const checkAhead = coalesced(async () => {
  const shown = one("#preflight");
  const form = shown.closest("form");
  if (one("input:invalid", form)) return;
  const body = JSON.stringify({ ...JSON.parse(form.dataset.given), ...Object.fromEntries(new FormData(form)) });
  try {
    shown.replaceChildren(await load("/api/preflight", { method: "POST", headers: { "Content-Type": "application/json" }, body }));
  } catch (error) {
    await released;
    shown.replaceChildren(element("div", { className: "note bad text", role: "alert", textContent: error.message }));
  }
});

let checking;
function checkSoon() {
  clearTimeout(checking);
  checking = setTimeout(checkAhead, 4 * TYPING_MS); // It replays the run, so it waits for a real pause.
}

addEventListener("DOMContentLoaded", () => one("#preflight") && checkAhead());
addEventListener("input", ({ target }) => target.closest("#start") && checkSoon());

CLICKS["[data-sentence]"] = (button) => {
  button.form.elements.sentence.value = button.dataset.sentence;
  checkSoon();
};

CLICKS["[data-copy]"] = async (button) => {
  await navigator.clipboard.writeText(one(button.dataset.copy).textContent);
  button.textContent = "Copied";
};
