// Searching the list of runs.
"use strict";

let searching;
addEventListener("input", ({ target }) => {
  if (target.id !== "search" || !one("#runs")) return;
  clearTimeout(searching);
  setParameters({ q: target.value, page: "" });
  searching = setTimeout(refresh, TYPING_MS);
});
