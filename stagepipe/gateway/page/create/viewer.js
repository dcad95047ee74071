// Shows the job that the address names: its progress and previews, and then its outputs.
// Each refresh brings the job itself, and starts again whatever a lost connection has cut off.

import { address, linkTo } from "../address.js";
import { download, events, get } from "../api.js";
import { fill, find, setBadge, setText, syncList } from "../dom.js";
import { duration, joined } from "../format.js";
import { hasEnded } from "../job-state.js";
import { refresh } from "../poll.js";
import { showActions } from "./actions.js";
import { showDetails } from "./details.js";
import { badgeOf, contentOf, hasThumbnail, pathOf, playerOf } from "./jobs.js";
import { showMessage, showPreview, showResult } from "./screen.js";
import { showThumbnail } from "./thumbnails.js";

const GONE = "This job is not here. It was deleted, has expired, belongs to another key, or was never stored.";

const viewer = find("#viewer");

let models = [];
let watched = null; // It has the `id`, the `job` if there is one, and what its events have brought.
let output = null; // It has the `index`, and then the `file` and its `url`.

// A job that has ended does not change, so it is not asked for again.
export async function loadWatched() {
  const id = address().job;
  if (!id) return { id };
  if (watched?.id === id && (!watched.job || hasEnded(watched.job))) return watched;
  try {
    return { id, job: await get(pathOf(id)) };
  } catch (error) {
    if (error.status !== 404) throw error;
    return { id };
  }
}

export function showViewer({ id, job }, served) {
  models = served;
  const isAnother = watched && watched.id !== id;
  if (!watched || isAnother) {
    closeViewer();
    watched = { id, aborter: new AbortController() };
  }
  watched.job = job;
  find(".about", viewer).hidden = !job;
  if (!job) return showMessage(id ? GONE : "Describe something and press Generate. It appears here as it is made.", "spark");

  const index = Math.min(Number(address().output ?? 0), job.n - 1);
  if (output?.index !== index) {
    dropOutput();
    output = { index, aborter: new AbortController() };
  }
  if (!hasEnded(job) && !watched.isFollowed) follow(watched);
  if (job.status === "completed" && !output.isAskedFor) fetchOutput(job, output);
  draw();
  if (isAnother) viewer.scrollIntoView({ block: "nearest" });
}

export function closeViewer() {
  watched?.aborter.abort();
  watched = null;
  dropOutput();
  showMessage("", "spark");
}

function dropOutput() {
  output?.aborter.abort();
  if (output?.url) URL.revokeObjectURL(output.url);
  output = null;
}

async function follow(mine) {
  mine.isFollowed = true;
  try {
    for await (const event of events(`${pathOf(mine.id)}/events`, mine.aborter.signal)) {
      if (mine !== watched || !mine.job) return;
      if (event.type === "progress") mine.step = event;
      else if (event.type === "preview") mine.preview = `data:image/${event.output_format};base64,${event.b64_json}`;
      else if (event.type === "text") mine.text = event.text;
      else if (event.object === "job" && hasEnded(event)) refresh();
      draw();
    }
  } catch {
    // The banner says that the server is away.
  } finally {
    mine.isFollowed = false;
  }
}

async function fetchOutput(job, mine) {
  mine.isAskedFor = true;
  try {
    const file = await download(contentOf(job, mine.index), mine.aborter.signal);
    if (mine !== output) return;
    Object.assign(mine, { file, url: URL.createObjectURL(file) });
    if (playerOf(job)) showResult(playerOf(job), mine.url, job.prompt);
    else showMessage(`A browser cannot show ${job.output_format} files. You can download it.`, "download");
  } catch (error) {
    Object.assign(mine, { error, isAskedFor: !error.isPassing });
  }
  if (mine === output) draw();
}

function draw() {
  const { step, preview, text } = watched;
  const job = { ...watched.job, revised_prompt: watched.job.revised_prompt ?? text };
  // An event that has got further is newer than the last refresh.
  if (!hasEnded(job) && step?.progress > job.progress) {
    Object.assign(job, { status: "in_progress", progress: step.progress, waiting_for: null });
  }
  const badge = badgeOf(job);
  setBadge(find(".badge", viewer), badge);
  // A screen reader hears of each change of state, but not of each step.
  fill(viewer, { ".doing": doingOf(job, step), "[role=status]": `Job ${badge.label.split(" ")[0]}.` });
  Object.assign(find("progress", viewer), { hidden: hasEnded(job), value: job.progress });
  setText(find(".failure", viewer), badge.label === "failed" ? job.error.message : "");
  showActions(job, output, models);
  showDetails(job, output.index);
  showOutputs(job);

  if (output.url) return;
  if (job.status === "failed") showMessage(badge.label === "failed" ? "The job failed." : "The job was cancelled.", "stop");
  else if (output.error) showMessage(`The result could not be fetched. ${output.error.message}`, "stop");
  else if (preview && output.index === 0) showPreview(preview);
  else showMessage(hasEnded(job) ? "Loading…" : job.status === "queued" || job.waiting_for ? "Waiting for a worker…" : "Working…", job.modality);
}

function doingOf(job, step) {
  if (hasEnded(job)) return "";
  const where = job.waiting_for ? `waiting for ${job.waiting_for}` : step && `${step.stage} · step ${step.step} of ${step.steps}`;
  return joined(where, job.eta_s && `about ${duration(Math.max(job.eta_s, 1))} left`);
}

function showOutputs(job) {
  const indices = job.status === "completed" && job.n > 1 ? [...Array(job.n).keys()] : [];
  syncList(find(".outputs", viewer), indices, {
    template: "#output-template",
    key: (index) => `${job.id} ${index}`,
    update(item, index) {
      const link = find("a", item);
      link.href = linkTo({ output: index });
      link.ariaLabel = `Output ${index + 1} of ${job.n}`;
      link.ariaCurrent = index === output.index ? "true" : null;
      setText(find("span", link), index + 1);
      if (hasThumbnail(job)) showThumbnail(find("img", link), job, index);
    },
  });
}
