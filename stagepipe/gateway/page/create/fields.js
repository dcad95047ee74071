// Lists the settings that a model takes for a task. The server checks the values, so none is checked here.

import { modalityOf, modeFor } from "./tasks.js";

export const FORMATS = { video: ["mp4"], image: ["png", "jpeg", "webp"], audio: ["wav", "flac", "mp3", "opus"] };
export const ARGUMENT = "extra_params.";

const SWITCH = ["true", "false"];

// `tasks` limits a field to those. One that `isOptional` is shown only for a model that says it takes it.
const FIELDS = [
  { name: "negative_prompt", label: "Negative prompt", isOptional: true, isText: true },
  { name: "size", label: "Size", tasks: ["video", "extend", "image"], suggestions: "shapes" },
  { name: "num_frames", label: "Frames", tasks: ["video", "extend"], keyboard: "numeric" },
  { name: "audio_length", label: "Seconds", tasks: ["audio"], keyboard: "decimal" },
  { name: "n", label: "Outputs", keyboard: "numeric" },
  { name: "num_inference_steps", label: "Steps", keyboard: "numeric" },
  { name: "guidance_scale", label: "Guidance", isOptional: true, keyboard: "decimal" },
  { name: "true_cfg_scale", label: "True CFG", isOptional: true, keyboard: "decimal" },
  { name: "strength", label: "Strength", isOptional: true, keyboard: "decimal" },
  { name: "seed", label: "Seed", keyboard: "numeric" },
  { name: "fps", label: "Frame rate", tasks: ["video"], keyboard: "decimal", isMore: true },
  { name: "output_format", label: "Format", tasks: ["image", "audio"], isMore: true },
  { name: "sampler", label: "Sampler", isOptional: true, isMore: true },
  { name: "flow_shift", label: "Flow shift", isOptional: true, keyboard: "decimal", isMore: true },
  { name: "guidance_scale_2", label: "Second guidance", isOptional: true, keyboard: "decimal", isMore: true },
  { name: "boundary_ratio", label: "Expert boundary", isOptional: true, keyboard: "decimal", isMore: true },
  { name: "sigmas", label: "Sigmas", isOptional: true, isMore: true },
  { name: "enhance_prompt", label: "Rewrite the prompt", isOptional: true, choices: SWITCH, isMore: true },
  { name: "enable_frame_interpolation", label: "Interpolate", tasks: ["video"], isOptional: true, choices: SWITCH, isMore: true },
];

export const labelOf = (name) => FIELDS.find((field) => field.name === name)?.label;

export const wordFor = (value) => ({ true: "on", false: "off" })[value] ?? String(value);

// Each field gets `usual`, the value that it has when it is left blank, as far as that is known.
export function fieldsOf(model, task, { kinds, hasAdapters }) {
  const defaults = { ...model.defaults, ...modeFor(model, task, kinds)?.defaults };
  const isTaken = ({ name, tasks, isOptional }) =>
    (tasks?.includes(task) ?? true) && (!isOptional || name in defaults || model.optional_fields.includes(name));
  const choices = { sampler: model.samplers, output_format: FORMATS[modalityOf(task)] };
  const usual = {
    ...(hasAdapters ? {} : defaults), // An adapter may bring defaults of its own.
    ...shapeDefaults(defaults, task, kinds),
    negative_prompt: defaults.negative_prompt,
    output_format: choices.output_format[0],
    n: defaults.n ?? 1,
    seed: defaults.seed ?? "random",
  };
  const common = FIELDS.filter(isTaken).map((field) => ({ choices: choices[field.name], ...field, usual: usual[field.name] }));
  return [...common, ...Object.entries(model.arguments).map(([name, rule]) => argumentField(name, rule, defaults))];
}

function shapeDefaults({ width, height }, task, kinds) {
  const size = kinds.length ? "as input" : width && `${width}x${height}`;
  return task === "video" && kinds.includes("video") ? { size, num_frames: "as clip", fps: "as clip" } : { size };
}

function argumentField(name, rule, defaults) {
  const choices = typeof rule.default === "boolean" ? SWITCH : rule.choices?.map(String);
  return { name: ARGUMENT + name, label: name, choices, usual: defaults.extra_params?.[name] ?? rule.default, isMore: true };
}

// The request's fields, from what was typed. A negative prompt that was emptied is a value, and other blanks are not.
export function settingsFrom(values, fields, task) {
  const settings = { output_format: FORMATS[modalityOf(task)][0], extra_params: {} };
  for (const { name, isText } of fields) {
    const value = isText ? values[name] : values[name]?.trim() || undefined;
    if (value === undefined) continue;
    if (name.startsWith(ARGUMENT)) settings.extra_params[name.slice(ARGUMENT.length)] = value;
    else settings[name === "size" && value.includes(":") ? "aspect_ratio" : name] = value;
  }
  return settings;
}

// What to type for a job's `settings`.
export function valuesFrom({ width, height, extra_params = {}, lora, ...settings }) {
  const own = Object.entries(extra_params).map(([name, value]) => [ARGUMENT + name, value]);
  const all = [...Object.entries(settings), ...own, ...(width ? [["size", `${width}x${height}`]] : [])];
  return Object.fromEntries(all.map(([name, value]) => [name, String(value)]));
}
