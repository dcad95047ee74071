// Works out from an entry of /v1/models what the model can be asked to make, and from which files.
// A task is a kind of output, or "extend". A mode is one combination of files that the model takes.

export const TASK_LABELS = { video: "Video", image: "Image", audio: "Sound", extend: "Extend" };

const KINDS = ["image", "last_frame", "video", "mask"];
const ONLY_FOR_VIDEO = ["last_frame", "video"];

const allOf = (mode) => [...mode.needs, ...mode.may_have];

const takes = (mode, kinds) =>
  mode.needs.every((kind) => kinds.includes(kind)) && kinds.every((kind) => allOf(mode).includes(kind));

export const modalityOf = (task) => (task === "extend" ? "video" : task);

export function tasksOf(model) {
  const tasks = model.modalities.filter((name) => name in TASK_LABELS);
  return tasks.includes("video") && modesOf(model, "extend").length ? [...tasks, "extend"] : tasks;
}

// The model lists the modes of all its outputs together, so its `tasks` say which go with this one.
function modesOf(model, task) {
  if (task === "extend") {
    const withoutClip = modesOf(model, "video").filter((mode) => !mode.needs.includes("video"));
    return withoutClip.filter((mode) => takes(mode, ["image"]) || takes(mode, ["image", "last_frame"]));
  }
  const sourceOf = (mode) => ["video", "image"].find((kind) => mode.needs.includes(kind)) ?? "text";
  const possible = model.inputs.filter((mode) => task === "video" || !mode.needs.some((kind) => ONLY_FOR_VIDEO.includes(kind)));
  const listed = possible.filter((mode) => model.tasks.includes(`${sourceOf(mode)}-to-${task}`));
  return listed.length ? listed : possible;
}

// The mode that the server will pick. To the model, the clip of an extension is an image.
export function modeFor(model, task, kinds) {
  const seen = task === "extend" ? ["image", ...kinds.filter((kind) => kind !== "video")] : kinds;
  return modesOf(model, task).find((mode) => takes(mode, seen));
}

// The kinds of file to offer, each with whether the task can do without it and how many it takes.
export function slotsOf(model, task) {
  const modes = modesOf(model, task);
  const slots = KINDS.filter((kind) => modes.some((mode) => allOf(mode).includes(kind))).map((kind) => ({
    kind,
    isRequired: modes.every((mode) => mode.needs.includes(kind)),
    most: kind === "image" ? Math.max(...modes.map((mode) => mode.max_images)) : 1,
  }));
  if (task === "extend") return [{ kind: "video", isRequired: true, most: 1 }, ...slots.filter((slot) => slot.kind === "last_frame")];
  return slots.filter((slot) => task === "video" || !ONLY_FOR_VIDEO.includes(slot.kind));
}

export const canStartFrom = (model, task, kind) =>
  tasksOf(model).includes(task) && slotsOf(model, task).some((slot) => slot.kind === kind);
