// Operate: every model's pools, the devices, the servers, the tenants and the recent jobs.

import { get, withQuery } from "../api.js";
import { showDevices } from "./devices.js";
import { showPipelines } from "./pipeline.js";
import { showServers, showTenants } from "./tables.js";
import { showRecentJobs } from "./timeline.js";

export const role = "admin";

async function loadModel({ name, health }) {
  const [status, recent] = await Promise.all(["status", "jobs"].map((part) => get(withQuery(`admin/${part}`, { model: name }))));
  return { name, health, status, recent };
}

export async function load() {
  const card = await get("admin/card");
  const [{ devices }, ...models] = await Promise.all([get("admin/devices"), ...card.models.map(loadModel)]);
  return { models, devices };
}

export function show({ models, devices }) {
  showPipelines(models);
  showDevices(devices, models);
  showServers(models);
  showTenants(models);
  showRecentJobs(models);
  return false;
}
