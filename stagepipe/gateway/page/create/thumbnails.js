// Fetches thumbnails one at a time, which leaves the browser's few connections to what the user is waiting for.

import { download } from "../api.js";
import { contentOf } from "./jobs.js";

const MOST_KEPT = 200;

const kept = new Map(); // By path, the promise of a URL.
let queue = Promise.resolve();

// It may be called at every refresh, and then tries again if the server was away.
export async function showThumbnail(img, job, index = 0) {
  const path = contentOf(job, index, "thumbnail");
  if (img.src) return;
  if (!kept.has(path)) kept.set(path, (queue = queue.then(() => fetchFor(img, path))));
  const url = await kept.get(path);
  if (url) img.src = url;
}

async function fetchFor(img, path) {
  if (kept.size > MOST_KEPT) {
    const [[oldest, url]] = kept;
    kept.delete(oldest);
    url.then((found) => found && URL.revokeObjectURL(found));
  }
  try {
    if (img.isConnected) return URL.createObjectURL(await download(path));
  } catch (error) {
    if (!error.isPassing && !error.isRefusal) return null;
  }
  kept.delete(path);
  return null;
}
