// Follows one job: its progress and previews, and then its result.

import { ApiError, download, events, get, post, postForFile } from "./api.js";
import { fill, find, setText } from "./dom.js";
import { count, duration } from "./format.js";

const RECONNECT_MS = 1000;

const viewer = find("#viewer");
const [placeholder, preview, video, audio] = find(".screen", viewer).children;
const about = find(".about", viewer);
const progress = find("progress", viewer);
const state = find(".state", viewer);
const cancel = find(".cancel", viewer);
const save = find(".save", viewer);
const problem = find(".error", viewer);

let watched = null;

export const watchedId = () => watched?.id;

const pathOf = (id) => `v1/videos/${encodeURIComponent(id)}`;
const hasEnded = (job) => job.status === "completed" || job.status === "failed";

// A job outlives a restart of the server, so a broken connection is tried again.
export async function watch(id, onEnded) {
  watched?.following.abort();
  watched = { id, following: new AbortController() };
  const { signal } = watched.following;
  clear();
  viewer.scrollIntoView({ block: "nearest" });
  while (!signal.aborted) {
    try {
      await follow(pathOf(id), signal);
      return onEnded();
    } catch (error) {
      if (signal.aborted) return;
      if (error.status === 404) return showText("This job was a blocking request, or has been removed.");
      setText(problem, error.isPassing ? `${error.message} Trying again…` : error.message);
      if (!error.isPassing) return showText("");
      await new Promise((resolve) => setTimeout(resolve, RECONNECT_MS));
    }
  }
}

// Leaving the request cancels its job.
export async function waitForFile(path, fields, format) {
  watched?.following.abort();
  watched = { id: null, following: new AbortController() };
  const { signal } = watched.following;
  clear();
  showText("Working…");
  const job = { prompt: fields.prompt, status: "in_progress", progress: 0, warnings: [], output_format: format };
  showJob(job);
  try {
    const { file, headers } = await postForFile(path, { ...fields, output_format: format }, signal);
    const [warnings, revised_prompt] = ["X-Warnings", "X-Revised-Prompt"].map((name) => JSON.parse(headers.get(name)));
    const [seed, inference_time_s] = [headers.get("X-Seed"), Number(headers.get("X-Inference-Time-S"))];
    const facts = { warnings: warnings ?? [], revised_prompt, seed, inference_time_s };
    showJob({ ...job, ...facts, status: "completed", progress: 100 });
    showResult({ ...job, id: `seed-${seed}` }, file);
  } catch (error) {
    if (signal !== watched.following.signal) return;
    about.hidden = true;
    showText(signal.aborted ? "Cancelled." : "");
    if (!signal.aborted) throw error;
  }
}

async function follow(path, signal) {
  let job = await get(path, { signal });
  showJob(job);
  if (!hasEnded(job)) {
    for await (const event of events(`${path}/events`, signal)) {
      if (event.object === "video") showJob((job = event));
      else if (event.type === "progress") showProgress(event);
      else if (event.type === "text") setText(find(".revised", viewer), event.text);
      else if (event.type === "preview") showPreview(event);
    }
  }
  if (!hasEnded(job)) throw new ApiError(503, "The server stopped sending this job's events.");
  if (job.status === "completed") showResult(job, await download(`${path}/content`, signal));
}

function showOnScreen(shown) {
  for (const element of [placeholder, preview, video, audio]) element.hidden = element !== shown;
}

function showText(text) {
  setText(placeholder, text);
  showOnScreen(placeholder);
}

function clear() {
  showText("Waiting for the first preview…");
  setText(problem, "");
  about.hidden = save.hidden = true;
  URL.revokeObjectURL(save.href);
  for (const player of [video, audio]) {
    player.removeAttribute("src");
    player.load();
  }
}

function showJob(job) {
  about.hidden = false;
  cancel.hidden = hasEnded(job);
  progress.value = job.progress;
  fill(viewer, { ".prompt": job.prompt, ".state": stateOf(job), ".warnings": job.warnings.join("\n") });
  setText(find(".revised", viewer), job.revised_prompt ?? "");
  setText(problem, job.error && job.error.code !== "cancelled" ? `The job failed: ${job.error.message}` : "");
  if (job.status === "failed") showText("No video.");
  else if (job.status === "completed" && preview.hidden) showText("Loading…");
}

function stateOf(job) {
  if (job.status === "failed") return job.error?.code === "cancelled" ? "Cancelled" : "Failed";
  if (job.status === "completed") {
    const shape = job.size ? [job.size, count(job.num_frames, "frame")] : [];
    return [...shape, `seed ${job.seed}`, duration(job.inference_time_s)].join(" · ");
  }
  return (job.status === "queued" ? "Queued" : "Running") + (job.eta_s ? ` · about ${duration(job.eta_s)} left` : "");
}

function showProgress(event) {
  progress.value = event.progress;
  setText(state, `${event.stage} · step ${event.step} of ${event.steps}`);
}

function showPreview(event) {
  preview.src = `data:image/${event.output_format};base64,${event.b64_json}`;
  showOnScreen(preview);
}

// A <video> cannot send a key, so it plays a copy.
function showResult(job, file) {
  save.href = URL.createObjectURL(file);
  save.download = `${job.id}.${job.output_format}`;
  save.hidden = false;
  const shown = { mp4: video, png: preview, wav: audio }[job.output_format];
  if (!shown) return showText(`A browser cannot play ${job.output_format}. You can save it.`);
  shown.src = save.href;
  showOnScreen(shown);
}

video.addEventListener("error", () => showText("This browser cannot play the video. You can save it."));
cancel.addEventListener("click", () => {
  if (!watched.id) return watched.following.abort();
  post(`${pathOf(watched.id)}/cancel`).catch((error) => setText(problem, `Could not cancel. ${error.message}`));
});
