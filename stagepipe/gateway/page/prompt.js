// The prompt box. The server checks the values, and its answer marks the field at fault.

import { post } from "./api.js";
import { find, setText } from "./dom.js";
import { waitForFile } from "./viewer.js";

const form = find("#generate form");
const problem = find(".error", form);

// A video is a stored job. The others are made while the request waits.
const KINDS = {
  video: { fields: ["size", "num_frames"] },
  image: { fields: ["size"], path: "v1/images/generations", format: "png", asFile: { response_format: "file" } },
  audio: { fields: ["audio_length"], path: "v1/audio/generate", format: "wav", asFile: {} },
};
let kind = KINDS.video;

export function showModel({ tasks, defaults }) {
  kind = KINDS[Object.keys(KINDS).find((name) => tasks.some((task) => task.endsWith(name)))] ?? KINDS.video;
  for (const name of ["size", "num_frames", "audio_length"]) {
    const field = form.elements[name];
    field.disabled = field.parentElement.hidden = !kind.fields.includes(name);
  }
  const size = defaults.size ?? (defaults.width && defaults.height && `${defaults.width}x${defaults.height}`);
  form.elements.size.placeholder = size || "auto";
  for (const name of ["num_frames", "audio_length", "num_inference_steps"]) {
    form.elements[name].placeholder = defaults[name] ?? "auto";
  }
}

export function onSubmitted(submitted) {
  let isSending = false; // Disabling the button instead would take its focus away.
  form.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && !event.repeat) form.requestSubmit();
  });
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (isSending) return;
    isSending = true;
    setText(problem, "");
    for (const field of form.elements) field.ariaInvalid = null;
    const given = [...new FormData(form)].filter(([name, value]) => name === "prompt" || value.trim());
    try {
      if (kind.path) return await waitForFile(kind.path, { ...Object.fromEntries(given), ...kind.asFile }, kind.format);
      // Not with `stream`, which would cancel the job when the tab is closed.
      submitted(await post("v1/videos", [...given, ["output_format", "mp4"]]));
    } catch (error) {
      setText(problem, error.message);
      form.elements.namedItem(error.param ?? "")?.setAttribute("aria-invalid", "true");
    } finally {
      isSending = false;
    }
  });
}
