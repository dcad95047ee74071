// Calls `load` and then `show`, one round at a time, while the tab is visible.

const INTERVAL_MS = 1000;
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

// Returns a function that starts a round at once.
export function poll(load, show) {
  let timer;
  let latest = 0;

  async function refresh() {
    clearTimeout(timer);
    const round = ++latest;
    if (document.hidden) return;
    try {
      const loaded = await load();
      await released;
      if (round === latest) show(loaded);
    } finally {
      if (round === latest) timer = setTimeout(refresh, INTERVAL_MS);
    }
  }

  document.addEventListener("visibilitychange", refresh);
  refresh();
  return refresh;
}
