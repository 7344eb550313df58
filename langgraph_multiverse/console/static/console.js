// The server draws and escapes every piece of a page. The scripts only fetch pieces and swap them in.
// This one has what the others share. They are classic scripts, since an import could not carry the token.
"use strict";

const TYPING_MS = 120;
// Only a page that was asked for with the token has it. A browser gets no cookie: access.py says why.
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
  const message = isJson ? (await response.json()).error : await response.text();
  throw Object.assign(new Error(message), { status: response.status });
}

async function post(url, data) {
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(data) };
  return (await request(url, options)).json();
}

async function load(url, options) {
  const template = document.createElement("template");
  template.innerHTML = await (await request(url, options)).text();
  await released;
  return template.content;
}

// What was scrolled stays so. Other scripts hear `swapped`, and put back what else the user had done there.
function swap(fresh, ...ids) {
  const { move, step } = document.activeElement?.dataset ?? {};
  for (const id of ids) {
    const old = document.getElementById(id);
    const part = fresh.getElementById(id);
    const { scrollTop } = old;
    const hadFocus = old.contains(document.activeElement);
    old.replaceWith(part);
    if (scrollTop && old.dataset.step === part.dataset.step) part.scrollTop = scrollTop;
    const same = one(`[data-move="${move}"]:enabled, .row[data-step="${step}"]`, part);
    if (hadFocus) (same ?? (move && one("[data-move]:enabled", part)))?.focus({ preventScroll: true });
  }
  dispatchEvent(new Event("swapped"));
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

function switchTheme() {
  const root = document.documentElement;
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.theme = root.dataset.theme = isDark ? "light" : "dark";
}

// What a click does, by selector. The other scripts add theirs.
const CLICKS = {
  "[data-more]": async (button) => {
    button.replaceWith(await load(button.dataset.more));
    dispatchEvent(new Event("swapped"));
  },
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
    dispatchEvent(new Event("swapped"));
  },
  true,
);

// Whether a key is meant for the page, and not for a field, a dialog or the browser.
function isShortcut(event) {
  const isModified = event.ctrlKey || event.metaKey || event.altKey;
  return !(isModified || event.target.closest("input, textarea") || one("form.editor, :popover-open"));
}

addEventListener("keydown", (event) => {
  if (event.key === "Escape") {
    const field = event.target.closest("input, textarea");
    if (field?.type === "search" && field.value) {
      field.value = "";
      field.dispatchEvent(new Event("input", { bubbles: true }));
    }
    field?.blur();
  } else if (event.key === "/" && isShortcut(event) && one("#search")) {
    event.preventDefault();
    one("#search").select();
  }
});

addEventListener("unhandledrejection", (event) => {
  event.preventDefault();
  Object.assign(one("#toast"), { textContent: event.reason.message, hidden: false });
});

// A page that the Back button restores must not keep the button that left it disabled.
addEventListener("pageshow", (event) => event.persisted && location.reload());

addEventListener("DOMContentLoaded", () => {
  const divergence = one(".pair.first");
  if (divergence?.getBoundingClientRect().top > 0.65 * innerHeight) divergence.scrollIntoView();
});
