// What a job was made with: its prompt, its settings and the server's warnings.

import { fill, find, syncList } from "../dom.js";
import { duration, moment } from "../format.js";
import { labelOf, wordFor } from "./fields.js";
import { seedOf } from "./jobs.js";

const box = find("#details");
const SHOWN_APART = ["seed", "n", "num_frames", "fps"];

export function showDetails(job, index) {
  fill(box, {
    ".prompt": job.prompt,
    ".revised": job.revised_prompt ? `Rewritten: ${job.revised_prompt}` : "",
    ".warnings": job.warnings.join("\n"),
  });
  syncList(find("dl", box), factsOf(job, index), {
    template: "#fact-template",
    key: ([label]) => label,
    update: (fact, [label, value]) => fill(fact, { dt: label, dd: wordFor(value) }),
  });
}

function factsOf(job, index) {
  const isClip = job.modality === "video";
  const settings = Object.entries(job.settings).filter(([name, value]) => !SHOWN_APART.includes(name) && value !== false);
  const facts = [
    ["Model", job.model],
    ["Seed", seedOf(job, index)],
    ["Size", job.settings.width && job.size],
    ["Frames", isClip ? `${job.num_frames} at ${job.fps} fps` : null],
    ...settings.filter(([name]) => name !== "negative_prompt").map(([name, value]) => [labelOf(name), value]),
    ...Object.entries(job.extra_params),
    ["Adapters", job.lora.map(({ name, scale }) => `${name} × ${scale}`).join(", ")],
    ["Inputs", job.inputs.join(", ")],
    ["Compute time", job.status === "completed" ? duration(job.inference_time_s) : null],
    ["Kept until", job.expires_at && moment(job.expires_at)],
    ["Negative prompt", job.settings.negative_prompt],
  ];
  return facts.filter(([label, value]) => label && (value ?? "") !== "");
}
