// Calls `load` and then `show`, one round at a time, while the tab is visible.

const BUSY_MS = 1000;
const IDLE_MS = 3000;
const LONGEST_PRESS_MS = 2000;

// A row that moved between a button's press and its release would swallow the click.
let released = Promise.resolve();
addEventListener("pointerdown", () => {
  released = new Promise((resolve) => {
    // The click comes just after the release.
    window.onpointerup = window.onpointercancel = () => setTimeout(resolve);
    setTimeout(resolve, LONGEST_PRESS_MS); // A context menu keeps the release to itself.
  });
});

let rounds;
let timer;
let latest = 0;

// `show` returns true if nothing is likely to change soon.
export function startPolling(load, show) {
  rounds = { load, show };
  document.addEventListener("visibilitychange", refresh);
  refresh();
}

// Starts a round at once. One that is under way is not shown, since it may be out of date.
export async function refresh() {
  clearTimeout(timer);
  const round = ++latest;
  if (document.hidden) return;
  let isIdle = false;
  try {
    const loaded = await rounds.load();
    await released;
    if (round === latest) isIdle = rounds.show(loaded);
  } finally {
    if (round === latest) timer = setTimeout(refresh, isIdle ? IDLE_MS : BUSY_MS);
  }
}
