// The tables of servers and of tenants.

import { fill, find, setBadge, setText, syncList } from "../dom.js";
import { duration, number } from "../format.js";

export function showServers(models) {
  const servers = models.flatMap((model) => model.status.servers);
  const own = servers.find((server) => server.is_this_one);
  const scope = `Pools, memory and jobs are those of ${own.name}. To scale or drain, open a server by its own address and not through a load balancer.`;
  const others = servers.filter((server) => !server.is_this_one);
  setText(find("#scope"), others.some((server) => server.alive) ? scope : "");
  syncList(find("#servers tbody"), servers, {
    template: "#server-template",
    key: (server) => `${server.name} ${server.model}`,
    update(row, server) {
      fill(row, {
        ".name": server.name,
        ".note": server.is_this_one && others.length ? "this one" : "",
        ".model": server.model,
        ".version": server.version,
        ".count": number(server.jobs),
      });
      find(".model", row).title = `Weights: ${server.weights ?? "not known yet"}`;
      setBadge(find(".badge", row), stateOf(server));
    },
  });
}

function stateOf({ alive, draining, ready }) {
  if (!alive) return { label: "lost", tone: "bad" };
  if (draining) return { label: "draining", tone: "warn" };
  return ready ? { label: "ready", tone: "good" } : { label: "not ready", tone: "active" };
}

// Each model counts a tenant's jobs and usage and applies its limits, so all those are added up.
export function showTenants(models) {
  const byName = Map.groupBy(models.flatMap((model) => model.status.tenants), (tenant) => tenant.name);
  const fault = models.map((model) => model.status.tenants_error).find(Boolean);
  setText(find("#tenants .error"), fault ? `The tenants file is not in use as it stands: ${fault}` : "");
  syncList(find("#tenants tbody"), [...byName.values()], {
    template: "#tenant-template",
    key: ([terms]) => terms.name,
    update(row, entries) {
      const [terms] = entries;
      const total = (pick) => entries.reduce((sum, entry) => sum + pick(entry), 0);
      // A model lists the default tenant only once it has had a job, so that tenant's total may not be known.
      const isLimited = (name) => entries.length === models.length && entries.every((entry) => entry[name]);
      const limitOf = (name) => (isLimited(name) ? ` of ${number(total((entry) => entry[name]))}` : "");
      fill(row, {
        th: terms.name,
        ".weight": terms.weight,
        ".running": number(total((entry) => entry.running)),
        ".most-running": limitOf("max_running_jobs"),
        ".queued": number(total((entry) => entry.queued)),
        ".most-queued": limitOf("max_queued_jobs"),
        ".ended": number(total((entry) => entry.usage.jobs)),
        ".frames": number(total((entry) => entry.usage.frames)),
        ".time": duration(total((entry) => entry.usage.device_seconds)),
      });
    },
  });
}
