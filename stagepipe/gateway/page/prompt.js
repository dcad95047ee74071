// The prompt box. The server checks the values, and its answer marks the field at fault.

import { post } from "./api.js";
import { find, setText } from "./dom.js";

const form = find("#generate form");
const problem = find(".error", form);

export function showDefaults(defaults) {
  const size = defaults.size ?? (defaults.width && defaults.height && `${defaults.width}x${defaults.height}`);
  form.elements.size.placeholder = size || "auto";
  for (const name of ["num_frames", "num_inference_steps"]) form.elements[name].placeholder = defaults[name] ?? "auto";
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
