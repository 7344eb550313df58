// Moving through a run's steps, and searching a step's state.
"use strict";

const MOVES = { ArrowUp: -1, ArrowLeft: -1, k: -1, ArrowDown: 1, ArrowRight: 1, j: 1, Home: -Infinity, End: Infinity };

// The row is marked at once. The panels follow when they have loaded.
const openStep = () => Number(one(".row[aria-current]").dataset.step);

// A run that can go on gives each row an address, since its steps' numbers may still move.
function rememberStep() {
  const { step, at = "" } = one(".row[aria-current]").dataset;
  setParameters({ step, at });
}

const showStep = coalesced(async () => {
  const step = openStep();
  rememberStep();
  setParameters({ q: one("#search").value, after: one("[name=after]:checked").value });
  const fresh = await load(`/step${location.search}`);
  swap(fresh, ...(one("#step").dataset.step === String(step) ? ["state"] : ["step", "changes", "state"]));
});

function goTo(index) {
  const step = Math.min(Math.max(index, 0), one("#steps").dataset.length - 1);
  if (step === openStep()) return rememberStep();
  const row = one(`.row[data-step="${step}"]`);
  if (!row) {
    setParameters({ step, at: "" });
    return location.replace(withToken(location));
  }
  one(".row[aria-current]").removeAttribute("aria-current");
  row.setAttribute("aria-current", "step");
  row.scrollIntoView({ block: "nearest" });
  return showStep();
}

// What is opened or closed in the state stays so from step to step.
const isOpen = new Map();
addEventListener("click", ({ target }) => {
  const node = !target.closest("button") && target.closest("#state summary")?.parentElement;
  if (node && node.dataset.pointer) isOpen.set(node.dataset.pointer, !node.open);
});

const hasChosenStep = () => new URL(location).searchParams.has("step");

addEventListener("swapped", () => {
  for (const node of document.querySelectorAll("#state [data-pointer]")) {
    node.open = isOpen.get(node.dataset.pointer) ?? node.open;
  }
  if (one("#head[data-unfinished]") && !hasChosenStep()) one(".row[aria-current]")?.scrollIntoView({ block: "nearest" });
});

CLICKS[".debugger .row[data-step]"] = (row) => goTo(Number(row.dataset.step));
CLICKS["[data-move]"] = (button) => goTo(openStep() + Number(button.dataset.move));

let typing;
addEventListener("input", ({ target }) => {
  if (target.name === "after") {
    target.blur();
    showStep();
  } else if (target.id === "search" && one("#step")) {
    clearTimeout(typing);
    typing = setTimeout(showStep, TYPING_MS);
  }
});

addEventListener("keydown", (event) => {
  if (!(event.key in MOVES && isShortcut(event) && one("#step"))) return;
  event.preventDefault();
  goTo(openStep() + MOVES[event.key]);
});

addEventListener("DOMContentLoaded", () => {
  if (!one("#steps")) return;
  one(".row[aria-current]").scrollIntoView({ block: "center" });
  if (hasChosenStep()) rememberStep();
});
