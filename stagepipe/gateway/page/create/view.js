// Create: the form, the viewer and the gallery. It uses only the public /v1 routes.

import { goTo } from "../address.js";
import { get } from "../api.js";
import { hasEnded } from "../job-state.js";
import { onSubmitted, showComposer } from "./composer.js";
import { loadPage, showGallery } from "./gallery.js";
import { closeViewer, loadWatched, showViewer } from "./viewer.js";

// The server reads its folders of adapters for each listing, so one is used for a while.
const MODELS_FRESH_MS = 30_000;

export const role = "api";

let listing = null;

async function loadModels(hasHealthChanged) {
  const isLoading = listing?.models.some((model) => !model.modalities.length);
  if (!listing || hasHealthChanged || isLoading || performance.now() - listing.at > MODELS_FRESH_MS) {
    listing = { models: (await get("v1/models")).data, at: performance.now() };
  }
  return listing.models;
}

export const load = (hasHealthChanged) => Promise.all([loadModels(hasHealthChanged), loadPage(), loadWatched()]);

export function show([models, page, watched]) {
  showComposer(models);
  showGallery(page);
  showViewer(watched, models);
  return page.data.every(hasEnded) && (!watched.job || hasEnded(watched.job));
}

// That stops the sound, and spares the workers the previews.
export function leave() {
  closeViewer();
  listing = null;
}

onSubmitted((job) => goTo({ job: job.id, output: null, after: null, status: null }));
