// The server draws and escapes every piece of a page. This script only fetches pieces and swaps them in.
"use strict";

const POLL_MS = 300;
const TYPING_MS = 120;
const MOVES = { ArrowUp: -1, ArrowLeft: -1, k: -1, ArrowDown: 1, ArrowRight: 1, j: 1, Home: -Infinity, End: Infinity };
// Only a page that was asked for with the token has it. A browser gets no cookie: guard.py says why.
const TOKEN = new URL(document.currentScript.src).searchParams.get("token");
const one = (selector, root = document) => root.querySelector(selector);

if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;
localStorage.token = TOKEN;
setParameters({ token: "" });

function withToken(address) {
  const url = new URL(address, location);
  if (url.origin === location.origin) url.searchParams.set("token", TOKEN);
  return url;
}

function setParameters(given) {
  const url = new URL(location);
  for (const [name, value] of Object.entries(given)) {
    if (value === "") url.searchParams.delete(name);
    else url.searchParams.set(name, value);
  }
  history.replaceState(null, "", url);
}

async function request(url, options) {
  const response = await fetch(withToken(url), options).catch(() => {
    throw new Error("The console does not answer. Is `multiverse serve` still running?");
  });
  if (response.ok) return response;
  const isJson = response.headers.get("Content-Type") === "application/json";
  throw new Error(isJson ? (await response.json()).error : await response.text());
}

async function post(url, data) {
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(data) };
  return (await request(url, options)).json();
}

async function load(url) {
  const template = document.createElement("template");
  template.innerHTML = await (await request(url)).text();
  await released;
  return template.content;
}

function swap(fresh, ...ids) {
  for (const id of ids) document.getElementById(id).replaceWith(fresh.getElementById(id));
}

// A click is lost if its element is replaced between the press and the release, so what has loaded waits for that.
let released, release;
addEventListener("pointerdown", () => {
  release?.();
  released = new Promise((done) => (release = done));
});
// The browser's own menus swallow the release.
for (const type of ["pointerup", "pointercancel", "contextmenu", "keydown"]) {
  addEventListener(type, () => release && setTimeout(release));
}

// One request at a time, and always one more after the last change: a held key must not queue up work.
function coalesced(work) {
  let busy = false;
  let again = false;
  return async () => {
    again = true;
    if (busy) return;
    busy = true;
    try {
      while (again) {
        again = false;
        await work();
      }
    } finally {
      busy = false;
    }
  };
}

function element(tag, properties) {
  return Object.assign(document.createElement(tag), properties);
}

// The list of runs, and a job, are loaded again for as long as they are unfinished.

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

// Stepping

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

// Editing in place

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

function switchTheme() {
  const root = document.documentElement;
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.theme = root.dataset.theme = isDark ? "light" : "dark";
}

const CLICKS = {
  ".debugger .row[data-step]": (row) => goTo(Number(row.dataset.step)),
  "[data-move]": (button) => goTo(openStep() + Number(button.dataset.move)),
  "[data-edit]": openEditor,
  "[data-cancel]": closeEditor,
  "[data-more]": async (button) => button.replaceWith(await load(button.dataset.more)),
  "[data-theme-switch]": switchTheme,
  "#toast": (toast) => (toast.hidden = true),
};

addEventListener("click", (event) => {
  // Only for this click, so that a link which is copied later has no token.
  const link = event.target.closest('a[href^="/"]');
  if (link) {
    const href = link.getAttribute("href");
    link.setAttribute("href", withToken(href));
    setTimeout(() => link.setAttribute("href", href));
  }
  if (event.ctrlKey || event.metaKey || event.shiftKey) return;
  for (const [selector, act] of Object.entries(CLICKS)) {
    const target = event.target.closest(selector);
    if (target) {
      event.preventDefault();
      return act(target);
    }
  }
});

addEventListener("submit", (event) => {
  if (!event.target.dataset.post) return;
  event.preventDefault();
  send(event.target);
});

// `toggle` does not bubble, so it is caught on its way down.
addEventListener(
  "toggle",
  async ({ target }) => {
    const url = target.open && target.dataset.load;
    if (!url) return;
    delete target.dataset.load;
    const inside = element("div", { className: "shown" });
    inside.append(await load(url));
    target.append(inside);
  },
  true,
);

let typing;
addEventListener("input", ({ target }) => {
  if (target.name === "after") {
    target.blur();
    return showStep();
  }
  if (target.id !== "search") return;
  clearTimeout(typing);
  if (one("#runs")) setParameters({ q: target.value, page: "" });
  typing = setTimeout(one("#runs") ? refresh : showStep, TYPING_MS);
});

addEventListener("keydown", (event) => {
  const field = event.target.closest("input, textarea");
  if (event.key === "Escape") {
    field?.blur();
    closeEditor();
  } else if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    field?.form?.requestSubmit();
  } else if (field || event.ctrlKey || event.metaKey || event.altKey || one("form.editor, :popover-open")) {
    return;
  } else if (event.key === "/" && one("#search")) {
    event.preventDefault();
    one("#search").select();
  } else if (event.key in MOVES && one("#step")) {
    event.preventDefault();
    goTo(openStep() + MOVES[event.key]);
  }
});

addEventListener("unhandledrejection", (event) => {
  event.preventDefault();
  Object.assign(one("#toast"), { textContent: event.reason.message, hidden: false });
});

// A page that the Back button restores must not keep the button that left it disabled.
addEventListener("pageshow", (event) => event.persisted && location.reload());

addEventListener("DOMContentLoaded", () => {
  one(".row[aria-current]")?.scrollIntoView({ block: "center" });
  const divergence = one(".pair.first");
  if (divergence?.getBoundingClientRect().top > 0.65 * innerHeight) divergence.scrollIntoView();
  follow();
});
