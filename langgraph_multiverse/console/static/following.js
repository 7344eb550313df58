// A page is loaded again for as long as it shows something unfinished.
// The parts that are swapped are those with `data-live`. Where that has a value, the part stays until the value changes.
"use strict";

const POLL_MS = 300;
const RETRY_MS = 2000;

const refresh = coalesced(async () => {
  const asked = location.href;
  try {
    // With no step chosen, a run that is being followed shows its latest.
    const fresh = await load(one("#steps") ? `${asked}&latest=1` : asked);
    if (location.href === asked) swap(fresh, ...outdated(fresh));
    if (document.body.classList.contains("out-of-touch")) one("#toast").hidden = true;
    document.body.classList.remove("out-of-touch");
    follow();
  } catch (error) {
    document.body.classList.add("out-of-touch");
    // An answer that refuses is final: the job is gone, or the console has another token.
    if (!(error.status < 500)) follow(RETRY_MS);
    throw error;
  }
});

function outdated(fresh) {
  const isOutdated = ({ id, dataset }) => {
    const part = fresh.getElementById(id);
    return part && (!dataset.live || dataset.live !== part.dataset.live);
  };
  return [...document.querySelectorAll("#runs, #total, [data-live]")].filter(isOutdated).map((part) => part.id);
}

let polling;
function follow(wait) {
  clearTimeout(polling);
  const destination = one("#job")?.dataset.destination;
  const unfinished = one("[data-unfinished]");
  if (destination) location.replace(withToken(destination));
  else if (unfinished || wait) polling = setTimeout(refresh, wait || Number(unfinished.dataset.unfinished) || POLL_MS);
}

addEventListener("DOMContentLoaded", () => follow());
