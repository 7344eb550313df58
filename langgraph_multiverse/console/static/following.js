// A page is loaded again for as long as it shows something unfinished.
"use strict";

const POLL_MS = 300;

const refresh = coalesced(async () => {
  swap(await load(location), ...["runs", "total", "job"].filter((id) => document.getElementById(id)));
  follow();
});

let polling;
function follow() {
  clearTimeout(polling);
  const destination = one("#job")?.dataset.destination;
  if (destination) location.replace(withToken(destination));
  else if (one("[data-unfinished]")) polling = setTimeout(refresh, POLL_MS);
}

addEventListener("DOMContentLoaded", follow);
