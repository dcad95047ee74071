// The recent jobs of all models. Each has its own time axis, from acceptance to its end, with a lane for each stage.

import { linkTo } from "../address.js";
import { fill, find, setBadge, syncList } from "../dom.js";
import { duration, joined, moment, stageColour } from "../format.js";
import { stateOf } from "../job-state.js";

const MOST_JOBS = 50;

const panel = find("#recent");

export function showRecentJobs(models) {
  const jobs = models.flatMap((model) => model.recent.jobs.map((job) => ({ job, model })));
  jobs.sort((one, other) => other.job.created_at - one.job.created_at);
  find(".empty", panel).hidden = jobs.length > 0;
  syncList(find(".jobs", panel), jobs.slice(0, MOST_JOBS), {
    template: "#job-template",
    key: ({ job }) => job.id,
    update(element, { job, model }) {
      const end = job.ended_at ?? model.recent.now;
      const isWaiting = job.status === "in_progress" && job.timeline.every((span) => span.end !== null);
      const state = stateOf(job, { errorCode: job.error_code, isWaiting });
      const left = job.eta_s && job.ended_at === null && `${duration(job.eta_s)} left`;
      const whose = joined(models.length > 1 && model.name, job.tenant !== "default" && job.tenant);
      fill(element, {
        ".prompt": job.prompt,
        ".times": joined(whose, moment(job.created_at), duration(end - job.created_at), left),
        ".error": state.label === "failed" ? job.error : "",
      });
      Object.assign(find(".prompt", element), { title: job.prompt, href: linkTo({ view: "create", job: job.id, output: null }) });
      setBadge(find(".badge", element), state);
      showTimeline(find(".timeline", element), job, end, model.status.stages.map((stage) => stage.name));
    },
  });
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
