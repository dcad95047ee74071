// Loads the server's state and hands it to the parts of the page.

import { get } from "./api.js";
import { find, setText } from "./dom.js";
import { showJobs } from "./jobs.js";
import { onKeyChange, showKeyForm } from "./keys.js";
import { showPipeline } from "./pipeline.js";
import { poll } from "./poll.js";
import { onSubmitted, showModel } from "./prompt.js";
import { watch, watchedId } from "./viewer.js";

const HEALTH_TONES = { healthy: "good", degraded: "warn", starting: "active", stopping: "warn" };

// What was refused is not asked for again until the key changes or the server restarts.
let refusals = {};

const outcomeOf = (promise) => promise.then((value) => ({ value }), (error) => ({ error }));

async function load() {
  const refused = refusals;
  const [health, models, admin] = await Promise.all([
    outcomeOf(get("health", { alsoAccept: 503 })),
    refused.models ?? outcomeOf(get("v1/models")),
    refused.admin ?? outcomeOf(Promise.all([get("admin/status"), get("admin/jobs")])),
  ]);
  if (models.error?.isRefusal) refused.models = models;
  if (admin.error?.isRefusal) refused.admin = admin;
  if (health.error) refusals = {};
  return { health, models, admin };
}

function show({ health, models, admin }) {
  showHealth(health, admin.error?.isRefusal ? null : admin.error);
  document.body.classList.toggle("stale", Boolean(admin.error));
  if (health.error) return;
  showKeyForm({ needsApiKey: models.error?.status === 401, needsAdminKey: admin.error?.status === 401 });
  showRefusal(admin.error?.isRefusal ? admin.error : null);
  if (models.value) {
    setText(find("#model"), models.value.data[0].id);
    showModel(models.value.data[0]);
  }
  if (admin.value) {
    const [status, jobs] = admin.value;
    showPipeline(status, refresh);
    showJobs(jobs, status.stages.map((stage) => stage.name), { watch: watchJob, watchedId: watchedId() });
  }
}

function showHealth({ value, error }, otherError) {
  const state = value?.status ?? "unreachable";
  setText(find("#health"), state);
  find("#health").dataset.tone = HEALTH_TONES[state] ?? "bad";
  const failure = error ?? otherError;
  setText(find("#trouble"), failure ? `${failure.message} Trying again…` : troubleOf(value));
}

function troubleOf({ status, detail, stages }) {
  const ailing = stages.filter((stage) => stage.status !== "ready");
  const causes = ailing.filter((stage) => stage.last_error).map((stage) => `${stage.name}: ${stage.last_error}`);
  // That is what scaling and draining look like, and the pool shows it.
  const isOnlyStartingWorkers = ailing.length && !causes.length && ailing.every((stage) => stage.replicas > 0);
  return !detail || (status === "degraded" && isOnlyStartingWorkers) ? "" : [detail, ...causes].join("\n");
}

function showRefusal(error) {
  document.body.classList.toggle("refused", Boolean(error));
  const reason = error?.status === 401 ? "This needs the admin key." : `Not available. ${error?.message}`;
  for (const element of document.querySelectorAll(".unavailable")) setText(element, error ? reason : "");
}

function watchJob(id) {
  watch(id, refresh);
  refresh();
}

const refresh = poll(load, show);
onSubmitted((job) => watchJob(job.id));
onKeyChange(() => {
  refusals = {};
  refresh();
});
