// Moving through a run's steps, and searching a step's state.
"use strict";

const MOVES = { ArrowUp: -1, ArrowLeft: -1, k: -1, ArrowDown: 1, ArrowRight: 1, j: 1, Home: -Infinity, End: Infinity };

// The row is marked at once. The panels follow when they have loaded.
const openStep = () => Number(one(".row[aria-current]").dataset.step);

const showStep = coalesced(async () => {
  const given = { step: openStep(), q: one("#search").value, after: one("[name=after]:checked").value };
  setParameters(given);
  const fresh = await load(`/step${location.search}`);
  if (one("#step").dataset.step === String(given.step)) return swap(fresh, "state");
  const { scrollTop } = one("#state");
  swap(fresh, "step", "changes", "state");
  if (scrollTop) one("#state").scrollTop = scrollTop;
});

function goTo(index) {
  const step = Math.min(Math.max(index, 0), one("#step").dataset.length - 1);
  if (step === openStep()) return;
  const row = one(`.row[data-step="${step}"]`);
  if (!row) {
    setParameters({ step });
    return location.replace(withToken(location));
  }
  one(".row[aria-current]").removeAttribute("aria-current");
  row.setAttribute("aria-current", "step");
  row.scrollIntoView({ block: "nearest" });
  return showStep();
}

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

addEventListener("DOMContentLoaded", () => one(".row[aria-current]")?.scrollIntoView({ block: "center" }));
