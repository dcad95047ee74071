// The server's health: a badge, and a banner that says what is wrong.

import { find, setBadge, setText } from "./dom.js";

const TONES = { healthy: "good", degraded: "warn", starting: "active", stopping: "warn" };

export const healthBadge = (state) => ({ label: state, tone: TONES[state] ?? "bad" });

// `failure` is the error, if any, that kept the view from loading.
export function showHealth(health, failure) {
  const badge = healthBadge(health?.status ?? "unreachable");
  setBadge(find("#health"), badge);
  const label = failure ? `${failure.message} Trying again…` : troubleOf(health);
  setText(find("#trouble"), label);
  find("#trouble").dataset.tone = failure ? "bad" : badge.tone;
}

function troubleOf({ status, detail, stages = [] }) {
  const ailing = stages.filter((stage) => stage.status !== "ready");
  const causes = ailing.filter((stage) => stage.last_error && !detail?.includes(stage.last_error));
  // That is what scaling and draining look like, and the pool shows it.
  const isOnlyStartingWorkers = ailing.length && ailing.every((stage) => stage.replicas > 0 && !stage.last_error);
  if (!detail || (status === "degraded" && isOnlyStartingWorkers)) return "";
  return [detail, ...causes.map((stage) => `${stage.name}: ${stage.last_error}`)].join("\n");
}
