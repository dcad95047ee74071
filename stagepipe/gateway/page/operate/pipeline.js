// Each model's pools, the edges between them, and the controls that change them.

import { confirmAction } from "../confirm.js";
import { fill, find, setBadge, setValue, syncList } from "../dom.js";
import { bytes, count, duration, percent, stageColour } from "../format.js";
import { healthBadge } from "../health.js";
import { change } from "./change.js";

export function showPipelines(models) {
  syncList(find("#pipelines"), models, { template: "#pipeline-template", key: (model) => model.name, update: showPipeline });
}

function showPipeline(panel, { name, health, status }) {
  const target = { model: name, problem: find(":scope > .error", panel) };
  panel.ariaLabel = `The pipeline of ${name}`;
  fill(panel, { h2: name, ".counts": `${status.jobs.running} running · ${status.jobs.queued} queued` });
  setBadge(find(".health", panel), healthBadge(health));
  syncList(find(".stages", panel), status.stages, {
    template: "#stage-template",
    key: (stage) => stage.name,
    create: (element, stage) => wireScaling(find("form", element), stage.name, target),
    update(element, stage, index) {
      element.style.setProperty("--stage", stageColour(index));
      showEdge(find(".edge", element), status.edges.find((edge) => edge.to === stage.name));
      showPool(find(".pool", element), stage, stage.name === status.bottleneck);
      showWorkers(find(".workers", element), stage.workers, target);
    },
  });
}

function showMeter(within, share) {
  find(".meter > span", within).style.width = percent(Math.min(share, 1));
}

function showEdge(element, edge) {
  element.hidden = !edge;
  if (!edge) return;
  fill(element, {
    ".connector": edge.connector,
    ".credits": `${edge.credits_in_use} / ${edge.credits} credits`,
    ".bytes": bytes(edge.bytes_in_use),
  });
  element.classList.toggle("in-use", edge.credits_in_use > 0);
  showMeter(element, edge.credits && edge.credits_in_use / edge.credits);
}

function showPool(element, stage, isBottleneck) {
  fill(element, {
    h3: stage.name,
    ".busy": percent(stage.busy),
    ".queued": stage.queued,
    ".paused": stage.paused,
    ".backlog": duration(stage.backlog_s),
    ".autoscale": stage.autoscale ? `auto ${stage.autoscale.min}–${stage.autoscale.max}` : "",
  });
  element.classList.toggle("bottleneck", isBottleneck);
  find(".mark", element).hidden = !isBottleneck;
  showMeter(element, stage.busy);
  const replicas = find("input", element);
  replicas.dataset.actual = stage.replicas;
  if (!replicas.classList.contains("edited")) setValue(replicas, stage.replicas);
}

// A step of one needs no question. More may be a slip, such as a digit typed after the old one.
function mayScale(name, model, from, to) {
  if (to > 0 && Math.abs(to - from) <= 1) return true;
  const more = `That starts ${count(to - from, "worker")} for ${model}, and each loads the pool's weights.`;
  const fewer = to ? `That ends ${count(from - to, "worker")} of ${model}. No job is lost.` : `Jobs for ${model} will wait until this pool has a worker again.`;
  return confirmAction({ title: `Scale ${name} from ${from} to ${to}?`, text: to > from ? more : fewer, action: `Scale to ${to}` });
}

function wireScaling(form, name, target) {
  const input = find("input", form);
  input.ariaLabel = `Replicas of ${name} in ${target.model}`;
  find("button", form).ariaLabel = `Scale ${name} in ${target.model}`;
  const revert = () => {
    input.classList.remove("edited");
    input.value = input.dataset.actual;
    if (input === document.activeElement) input.select(); // The next digit then replaces the count.
  };
  input.addEventListener("input", () => input.classList.add("edited"));
  input.addEventListener("keydown", (event) => event.key === "Escape" && revert());
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const replicas = input.valueAsNumber;
    if (!(await mayScale(name, target.model, Number(input.dataset.actual), replicas))) return revert();
    const isDone = await change(target, "stages", name, "scale", { replicas });
    if (input.valueAsNumber !== replicas) return;
    if (isDone) input.classList.remove("edited");
    else revert();
  });
}

function showWorkers(list, workers, target) {
  syncList(list, workers, {
    template: "#worker-template",
    key: (worker) => worker.id,
    create(element, { id, device }) {
      const button = find("button", element);
      button.ariaLabel = `Drain ${id} of ${target.model}`;
      button.addEventListener("click", async () => {
        const answer = await confirmAction({
          title: `Drain ${id} of ${target.model}?`,
          text: "No job is lost. The pool keeps its size, so another worker starts once this one has gone.",
          action: "Drain",
          option: device === "cpu" ? "" : `Also cordon ${device}, so that no new worker starts on it`,
        });
        if (answer) await change(target, "workers", id, "drain", { cordon: answer.ticked });
      });
    },
    update(element, worker) {
      const state = worker.state !== "ready" ? worker.state : worker.jobs.length ? "working" : "idle";
      const doing = state === "working" ? count(worker.jobs.length, "job") : state;
      fill(element, { ".id": worker.id, ".doing": `${worker.device} · ${doing}` });
      element.dataset.state = state;
      find(".id", element).title = `pid ${worker.pid} on ${worker.host}`;
    },
  });
}
