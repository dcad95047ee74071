// The form that starts a job. It is drawn from a draft, which outlasts a reload but for its files.

import { ApiError, post } from "../api.js";
import { find, setText, setValue, syncList, syncOptions } from "../dom.js";
import { bytes } from "../format.js";
import { refresh } from "../poll.js";
import { showProblem } from "../problems.js";
import { recall, remember } from "../storage.js";
import { showAdapters } from "./adapters.js";
import { showControls } from "./controls.js";
import { fieldsOf, settingsFrom } from "./fields.js";
import { slotsOf, TASK_LABELS, tasksOf } from "./tasks.js";
import { nameOf, onUploadsChange, replaceUploads, showUploads, uploadsFor } from "./uploads.js";

const DOUBLE_PRESS_MS = 800;
// The control for each of the other names that an error may give.
const CONTROLS = { aspect_ratio: "size", width: "size", height: "size", input_reference: "image", video_reference: "video" };

const form = find("#composer");
const problem = find(".error", form);
const generate = find(".primary", form);

let models = [];
let draft = { model: null, task: null, prompt: "", values: {}, adapters: [], ...recall("draft") };
let sentAt = -Infinity;
let isSending = false; // Disabling the button instead would take its focus away.

// What the draft comes to with the models that are served now.
function current() {
  const model = models.find(({ id }) => id === draft.model) ?? models[0];
  const tasks = tasksOf(model);
  const task = tasks.includes(draft.task) ? draft.task : tasks[0];
  if (!task) return { model, tasks, slots: [], uploads: [], fields: [] };
  const slots = slotsOf(model, task);
  const uploads = uploadsFor(slots);
  const kinds = [...new Set(uploads.map(({ kind }) => kind))];
  return { model, tasks, task, slots, uploads, fields: fieldsOf(model, task, { kinds, hasAdapters: draft.adapters.length > 0 }) };
}

export function showComposer(served) {
  models = served;
  const { model, tasks, task, slots, fields } = current();
  syncOptions(form.elements.model, models.map(({ id }) => [id, id]));
  setValue(form.elements.model, model.id);
  setValue(form.elements.prompt, draft.prompt);
  find(".not-ready", form).hidden = Boolean(task);
  showTasks(tasks, task);
  showUploads(slots);
  showControls(find(".usual", form), fields.filter((field) => !field.isMore), draft.values);
  showControls(find(".more .fields", form), fields.filter((field) => field.isMore), draft.values);
  find(".more", form).hidden = !task;
  showAdapters(model, draft.adapters, changed);
}

function showTasks(tasks, chosen) {
  find(".tasks", form).hidden = tasks.length < 2;
  syncList(find(".tasks", form), tasks, {
    template: "#task-template",
    key: (task) => task,
    update(label, task) {
      Object.assign(find("input", label), { value: task, checked: task === chosen });
      setText(find("span", label), TASK_LABELS[task]);
    },
  });
}

function changed() {
  sentAt = -Infinity;
  remember("draft", draft);
  showComposer(models);
}

// Replaces the whole draft. Each of `files` has a `kind` and a `file`.
export function compose({ files = [], ...fresh }) {
  draft = { values: {}, adapters: [], ...fresh };
  replaceUploads(files);
  markProblem(null);
  changed();
  form.elements.prompt.focus();
}

function markProblem(error) {
  showProblem(problem, error);
  for (const control of form.elements) control.ariaInvalid = null;
  const control = error?.param && form.elements.namedItem(CONTROLS[error.param] ?? error.param);
  if (!(control instanceof Element)) return;
  control.ariaInvalid = "true";
  control.closest("details")?.setAttribute("open", "");
  control.focus();
}

function send() {
  const { model, task, slots, uploads, fields } = current();
  const lacking = slots.find((slot) => slot.isRequired && !uploads.some(({ kind }) => kind === slot.kind));
  if (lacking) throw new ApiError(400, `Add the ${nameOf(lacking.kind)} that this job needs.`, lacking.kind);
  // The server would cut such an upload off, and a browser then hides its answer.
  const [size, limit] = [uploads.reduce((sum, { file }) => sum + file.size, 0), model.limits.max_upload_bytes];
  if (size > limit) throw new ApiError(413, `The files come to ${bytes(size)}, and this model takes ${bytes(limit)}.`);

  const settings = task ? settingsFrom(draft.values, fields, task) : {};
  const lora = draft.adapters.length ? draft.adapters : null;
  const body = new FormData();
  // As JSON, since a form would turn each line break of a prompt into two characters.
  body.append("extra_body", JSON.stringify({ model: model.id, prompt: draft.prompt, lora, ...settings }));
  for (const { kind, file } of uploads) body.append(kind, file);
  return post(task === "extend" ? "v1/videos/extensions" : "v1/jobs", body);
}

export function onSubmitted(submitted) {
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (isSending || event.timeStamp - sentAt < DOUBLE_PRESS_MS) return;
    [isSending, sentAt] = [true, event.timeStamp];
    generate.ariaBusy = "true";
    markProblem(null);
    try {
      submitted(await send());
    } catch (error) {
      markProblem(error);
      refresh();
    } finally {
      [isSending, generate.ariaBusy] = [false, null];
    }
  });
}

function onEdit({ type, target }) {
  // A list is read once a choice is made, and everything else as it is typed.
  if (target.type === "file" || (type === "change") !== target.matches("select")) return;
  if (target.ariaInvalid) markProblem(null);
  if (target.name === "model") {
    // One model's settings seldom suit another.
    draft = { ...draft, model: target.value, task: null, values: {}, adapters: [] };
    markProblem(null);
  } else if (target.name === "task") {
    draft.task = target.value;
    delete draft.values.output_format;
  } else if (target.name === "prompt") {
    draft.prompt = target.value;
  } else if (target.name) {
    draft.values[target.name] = target.value;
  }
  changed();
}

form.addEventListener("input", onEdit);
form.addEventListener("change", onEdit);
form.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  if (!event.repeat) form.requestSubmit();
});
generate.addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
find(".reset", form).addEventListener("click", () => compose({ model: draft.model, task: draft.task, prompt: draft.prompt }));
onUploadsChange(() => {
  markProblem(null);
  changed();
});
