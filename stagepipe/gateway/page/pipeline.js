// The pools, the edges between them, and the controls that change them.

import { post } from "./api.js";
import { confirmAction, fill, find, setText, syncList } from "./dom.js";
import { bytes, count, duration, percent, stageColour } from "./format.js";

const panel = find("#pipeline");

export function showPipeline(status, refresh) {
  async function change(kind, name, action, fields) {
    const problem = find(":scope > .error", panel);
    setText(problem, "");
    try {
      await post(`admin/${kind}/${encodeURIComponent(name)}/${action}`, fields);
      return true;
    } catch (error) {
      setText(problem, `Could not ${action} ${name}. ${error.message}`);
      return false;
    } finally {
      refresh();
    }
  }

  setText(find(".counts", panel), `${status.jobs.running} running · ${status.jobs.queued} queued`);
  syncList(find(".stages", panel), status.stages, {
    template: "#stage-template",
    key: (stage) => stage.name,
    create: (element, stage) => wireScaling(find("form", element), stage.name, change),
    update(element, stage, index) {
      element.style.setProperty("--stage", stageColour(index));
      showEdge(find(".edge", element), status.edges.find((edge) => edge.to === stage.name));
      showPool(find(".pool", element), stage, stage.name === status.bottleneck);
      showWorkers(find(".workers", element), stage.workers, change);
    },
  });
  syncList(find(".cordoned", panel), status.cordoned, {
    template: "#cordon-template",
    key: (device) => device,
    create(element, device) {
      fill(element, { ".badge": `${device} is cordoned` });
      find("button", element).ariaLabel = `Uncordon ${device}`;
      find("button", element).addEventListener("click", () => change("devices", device, "uncordon"));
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
  if (!replicas.classList.contains("edited") && replicas.value !== String(stage.replicas)) {
    replicas.value = stage.replicas;
  }
}

function wireScaling(form, name, change) {
  const input = find("input", form);
  input.ariaLabel = `Replicas of ${name}`;
  find("button", form).ariaLabel = `Scale ${name}`;
  input.addEventListener("input", () => input.classList.add("edited"));
  input.addEventListener("keydown", (event) => event.key === "Escape" && input.classList.remove("edited"));
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const replicas = input.valueAsNumber;
    const question = {
      title: `Scale ${name} to zero?`,
      text: "Jobs will wait until this pool has a worker again.",
      action: "Scale to zero",
    };
    if (replicas === 0 && !(await confirmAction(question))) return;
    const isDone = await change("stages", name, "scale", { replicas });
    if (isDone && input.valueAsNumber === replicas) input.classList.remove("edited");
  });
}

function showWorkers(list, workers, change) {
  syncList(list, workers, {
    template: "#worker-template",
    key: (worker) => worker.id,
    create(element, { id, device }) {
      const button = find("button", element);
      button.ariaLabel = `Drain ${id}`;
      button.addEventListener("click", async () => {
        const answer = await confirmAction({
          title: `Drain ${id}?`,
          text: "No job is lost. The pool keeps its size, so another worker starts once this one has gone.",
          action: "Drain",
          option: device === "cpu" ? "" : `Also cordon ${device}, so that no new worker starts on it`,
        });
        if (answer) await change("workers", id, "drain", { cordon: answer.ticked });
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
