// The user's stored jobs, newest first and a page at a time.

import { address, goTo, linkTo } from "../address.js";
import { get, withQuery } from "../api.js";
import { fill, find, setBadge, setIcon, setText, setValue, syncList } from "../dom.js";
import { joined, moment } from "../format.js";
import { hasEnded } from "../job-state.js";
import { showProblem } from "../problems.js";
import { badgeOf, hasThumbnail, kindOf, shapeOf } from "./jobs.js";
import { showThumbnail } from "./thumbnails.js";

const PAGE_SIZE = 24;

const panel = find("#gallery");
const tiles = find(".tiles", panel);
const filter = find("select", panel);
const [newer, older] = panel.querySelectorAll("footer button");
let shown = { data: [] };

export async function loadPage() {
  const { after, status } = address();
  return { ...(await get(withQuery("v1/jobs", { limit: PAGE_SIZE, after, status }))), after, status };
}

export function showGallery(page) {
  if (page.after !== shown.after) tiles.scrollTop = 0;
  shown = page;
  setValue(filter, page.status ?? "");
  // Not `disabled`, which would take the focus from a button that has just reached the last page.
  newer.ariaDisabled = String(!page.after);
  older.ariaDisabled = String(!page.has_more);
  find("footer", panel).hidden = !page.after && !page.has_more;
  const nothing = page.after || page.status ? "There is nothing here." : "What you make is kept here.";
  setText(find(".empty", panel), page.data.length ? "" : nothing);
  syncList(tiles, page.data, { template: "#tile-template", key: (job) => job.id, update: showTile });
}

function showTile(tile, job) {
  const [link, badge, progress] = ["a", ".badge", "progress"].map((selector) => find(selector, tile));
  link.href = linkTo({ job: job.id, output: null });
  link.ariaCurrent = job.id === address().job ? "true" : null;
  link.title = `${job.prompt}\n${joined(job.model, moment(job.created_at))}`;
  fill(tile, {
    ".prompt": job.prompt,
    ".facts": shapeOf(job),
    ".kind span": kindOf(job),
  });
  for (const icon of tile.querySelectorAll("svg")) setIcon(icon, job.modality);
  find(".kind span", tile).classList.toggle("unseen", job.n === 1);
  setBadge(badge, badgeOf(job));
  badge.hidden = job.status === "completed";
  progress.hidden = hasEnded(job);
  progress.value = job.progress;
  if (hasThumbnail(job)) showThumbnail(find("img", tile), job);
}

filter.addEventListener("change", () => goTo({ status: filter.value, after: null }));

older.addEventListener("click", () => shown.has_more && goTo({ after: shown.last_id }));

// A page is named by the job before its first, so that is looked up.
newer.addEventListener("click", async () => {
  if (!shown.after) return;
  const problem = find(".error", panel);
  try {
    const query = { order: "asc", after: shown.first_id ?? shown.after, limit: PAGE_SIZE + 1, status: shown.status };
    goTo({ after: (await get(withQuery("v1/jobs", query))).data[PAGE_SIZE]?.id });
    showProblem(problem, null);
  } catch (error) {
    showProblem(problem, error);
  }
});
