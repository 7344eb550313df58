// Searching and filtering the list of runs.
"use strict";

let searching;
function filter(form) {
  clearTimeout(searching);
  if (!form.reportValidity()) return;
  setParameters({ ...Object.fromEntries(new FormData(form)), page: "" });
  searching = setTimeout(refresh, TYPING_MS);
}

// Words are searched as they are typed. Half of a tool's name or of a key=value would match nothing.
addEventListener("input", ({ target }) => target.id === "search" && target.form?.id === "filters" && filter(target.form));
addEventListener("change", ({ target }) => target.id !== "search" && target.form?.id === "filters" && filter(target.form));
