// The buttons that act on the job in the viewer.

import { address, goTo } from "../address.js";
import { download, post, remove } from "../api.js";
import { confirmAction } from "../confirm.js";
import { find } from "../dom.js";
import { hasEnded } from "../job-state.js";
import { refresh } from "../poll.js";
import { showProblem } from "../problems.js";
import { adaptersOf } from "./adapters.js";
import { compose } from "./composer.js";
import { valuesFrom } from "./fields.js";
import { pathOf, playerOf, seedOf } from "./jobs.js";
import { canStartFrom } from "./tasks.js";

const bar = find("#actions");
const problem = find("#viewer .problem");

// For each button that starts a new job from a result: its task, by the kind of that result.
const NEXT_TASKS = {
  edit: { video: "video", image: "image" },
  animate: { image: "video" },
  extend: { video: "extend" },
};

let shownId = null;

// `output` has the `index` that is being looked at, and its `file` and `url` once that has been fetched.
export function showActions(job, output, models) {
  if (job.id !== shownId) showProblem(problem, null);
  shownId = job.id;
  offer("cancel", !hasEnded(job), () => post(`${pathOf(job.id)}/cancel`));
  offer("reuse", job.modality !== "text" && models.some(({ id }) => id === job.model), () => reuse(job));
  offer("delete", hasEnded(job), () => deleteJob(job));

  const name = `${job.prompt.match(/[\p{L}\p{N}]+/gu)?.join("-").slice(0, 48) ?? job.modality}-${seedOf(job, output.index)}.${job.output_format}`;
  const save = find(".download", bar);
  save.hidden = !output.url;
  if (output.url) Object.assign(save, { href: output.url, download: name });

  for (const [button, tasks] of Object.entries(NEXT_TASKS)) {
    const task = tasks[job.modality];
    const able = models.filter((model) => canStartFrom(model, task, job.modality));
    const model = able.find(({ id }) => id === job.model) ?? able[0];
    offer(button, model && output.file && playerOf(job), () => {
      const file = new File([output.file], name, { type: output.file.type });
      compose({ model: model.id, task, prompt: job.prompt, files: [{ kind: job.modality, file }] });
    });
  }
}

function offer(name, isPossible, act) {
  const button = find(`.${name}`, bar);
  if (!isPossible && button === document.activeElement) find("#viewer").focus();
  button.hidden = !isPossible;
  button.onclick = async () => {
    showProblem(problem, null);
    try {
      await act();
    } catch (error) {
      showProblem(problem, error, `“${button.textContent.trim()}” failed.`);
    }
    refresh();
  };
}

async function reuse(job) {
  const fetchInput = async (name) => ({
    kind: name === "extend" ? "video" : name.replace(/_\d+$/, ""),
    file: new File([await download(`${pathOf(job.id)}/inputs/${name}`)], name),
  });
  compose({
    model: job.model,
    task: job.inputs.includes("extend") ? "extend" : job.modality,
    prompt: job.prompt,
    values: valuesFrom(job.settings),
    adapters: adaptersOf(job),
    files: await Promise.all(job.inputs.map(fetchInput)),
  });
}

async function deleteJob(job) {
  const text = `${job.n > 1 ? `All ${job.n} outputs` : "It"} will be removed from the server for good.`;
  if (!(await confirmAction({ title: "Delete this job?", text, action: "Delete" }))) return;
  await remove(pathOf(job.id));
  if (address().job === job.id) goTo({ job: null, output: null });
  find("#viewer").focus();
}
