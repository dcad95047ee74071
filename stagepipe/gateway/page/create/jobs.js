// A stored job, as /v1/jobs gives it: where its files are, and what is said about it.

import { withQuery } from "../api.js";
import { count, joined } from "../format.js";
import { stateOf } from "../job-state.js";

const PLAYERS = { mp4: "video", png: "img", jpeg: "img", webp: "img", wav: "audio", flac: "audio", mp3: "audio", opus: "audio" };

export const pathOf = (id) => `v1/jobs/${id}`;

// The page's policy lets it fetch only from its own server, so it cannot follow a redirect to a bucket.
export const contentOf = (job, index, variant) => withQuery(`${pathOf(job.id)}/content`, { index, variant, redirect: "false" });

// The element that shows its output, if a browser can.
export const playerOf = (job) => PLAYERS[job.output_format];

export const hasThumbnail = (job) => job.status === "completed" && ["video", "image"].includes(job.modality);

export const seedOf = (job, index) => BigInt(job.seed) + BigInt(index);

export const badgeOf = (job) =>
  stateOf(job, { errorCode: job.error?.code, isWaiting: job.status === "in_progress" && job.waiting_for });

export function shapeOf(job) {
  const length = `${Number(Number(job.seconds).toFixed(1))} s`;
  const size = job.size.replace("x", "×");
  return { video: joined(size, length), image: size, audio: length, text: "text" }[job.modality];
}

export const kindOf = (job) => count(job.n, { video: "clip", image: "image", audio: "sound", text: "text" }[job.modality]);
