// Keeps the view that the address names up to date, or says why it cannot be shown.

import { address, linkTo } from "./address.js";
import { get, keyOf, outcomeOf } from "./api.js";
import * as create from "./create/view.js";
import { find, setText } from "./dom.js";
import { showHealth } from "./health.js";
import { askForKey, onKeyAccepted } from "./keys.js";
import * as operate from "./operate/view.js";
import { refresh, startPolling } from "./poll.js";
import { clearPassingProblems } from "./problems.js";

// A view has the `role` whose key it needs, `load` and `show`, and perhaps `leave`.
const VIEWS = { create, operate };

// What was refused is not asked for again until a key is given or the server's health changes.
let refusals = {};
let lastHealth = null;
let wasServing = true;

async function load() {
  const name = address().view;
  const health = await outcomeOf(get("health", { alsoAccept: 503, key: keyOf(VIEWS[name].role) }));
  const hasChanged = health.value?.status !== lastHealth;
  if (hasChanged) refusals = {};
  const content = health.error ? health : (refusals[name] ?? (await outcomeOf(VIEWS[name].load(hasChanged))));
  return { name, health: health.value, content };
}

function show({ name, health, content: { value, error } }) {
  const refusal = error?.isRefusal ? error : null;
  lastHealth = health?.status;
  if (refusal) refusals[name] = { error };
  showHealth(health, refusal ? null : error);
  const isServing = !error && ["healthy", "degraded"].includes(health.status);
  if (isServing && !wasServing) clearPassingProblems();
  wasServing = isServing;
  document.body.classList.toggle("stale", Boolean(error));
  if (error && !refusal) return false;

  askForKey(refusal?.status === 401 ? VIEWS[name].role : null);
  setText(find("#refusal"), refusal?.status === 403 ? `This view is closed: ${refusal.message}` : "");
  reveal(refusal ? null : name);
  return refusal ? true : VIEWS[name].show(value);
}

function reveal(shown) {
  for (const [name, view] of Object.entries(VIEWS)) {
    find(`#${name}-view`).hidden = name !== shown;
    if (name !== shown) view.leave?.();
  }
}

function showTabs() {
  for (const tab of document.querySelectorAll("nav [data-view]")) {
    const isCurrent = tab.dataset.view === address().view;
    tab.href = linkTo({ view: tab.dataset.view });
    tab.ariaCurrent = isCurrent ? "page" : null;
    if (isCurrent) document.title = `${tab.textContent} · stagepipe`;
  }
}

addEventListener("hashchange", () => {
  showTabs();
  refresh();
});
onKeyAccepted(() => {
  refusals = {};
  refresh();
});
showTabs();
startPolling(load, show);
