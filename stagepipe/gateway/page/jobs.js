// Recent jobs. Each has its own time axis, from acceptance to its end, with a lane for each stage.

import { fill, find, syncList } from "./dom.js";
import { duration, stageColour } from "./format.js";

const panel = find("#jobs");
const TONES = { queued: "", in_progress: "active", completed: "good", failed: "bad" };

export function showJobs({ now, jobs }, stageNames, { watch, watchedId }) {
  find(".none", panel).hidden = jobs.length > 0;
  syncList(find(".jobs", panel), jobs, {
    template: "#job-template",
    key: (job) => job.id,
    create(element, job) {
      const prompt = find(".prompt", element);
      prompt.title = job.prompt;
      prompt.disabled = !job.id.startsWith("video"); // Only these can be fetched by their id.
      prompt.addEventListener("click", () => watch(job.id));
    },
    update(element, job) {
      const end = job.ended_at ?? now;
      fill(element, {
        ".prompt": job.prompt,
        ".badge": job.status === "in_progress" ? `running ${job.progress}%` : job.status,
        ".times": timesOf(job, end),
        ".error": job.error ?? "",
      });
      find(".badge", element).dataset.tone = TONES[job.status];
      element.ariaCurrent = job.id === watchedId ? "true" : null;
      showTimeline(find(".timeline", element), job, end, stageNames);
    },
  });
}

function timesOf(job, end) {
  const accepted = new Date(1000 * job.created_at);
  const isToday = accepted.toDateString() === new Date().toDateString();
  const parts = [isToday ? accepted.toLocaleTimeString() : accepted.toLocaleString(), duration(end - job.created_at)];
  if (job.eta_s && job.ended_at === null) parts.push(`${duration(job.eta_s)} left`);
  return parts.join(" · ");
}

function showTimeline(list, job, end, stageNames) {
  const lengthOf = (span) => (span.end ?? end) - span.start;
  const shareOf = (seconds) => `${(100 * seconds) / Math.max(end - job.created_at, 1e-6)}%`;
  // A stored job may have run on stages that the config no longer has.
  const lanes = [...new Set([...stageNames, ...job.timeline.map((span) => span.stage)])];
  syncList(list, lanes, {
    template: "#lane-template",
    key: (stage) => stage,
    update(lane, stage, index) {
      const spans = job.timeline.filter((span) => span.stage === stage);
      const took = spans.reduce((sum, span) => sum + lengthOf(span), 0);
      fill(lane, { ".name": stage, ".took": spans.length ? duration(took) : "" });
      lane.style.setProperty("--stage", stageColour(index));
      syncList(find(".track", lane), spans, {
        template: "#span-template",
        key: (_, position) => position,
        update(bar, span) {
          bar.style.setProperty("--start", shareOf(span.start - job.created_at));
          bar.style.width = shareOf(lengthOf(span));
          bar.classList.toggle("running", span.end === null);
          bar.title = `${span.worker}: ${duration(lengthOf(span))}`;
        },
      });
    },
  });
}
