// Each device's memory, as a bar with a part for each of its workers.

import { fill, find, syncList } from "../dom.js";
import { bytes, joined, percent, stageColour } from "../format.js";
import { change } from "./change.js";

const panel = find("#devices");

export function showDevices(devices, models) {
  const stagesOf = (name) => models.find((model) => model.name === name)?.status.stages ?? [];
  const colourOf = ({ model, stage }) => stageColour(stagesOf(model).findIndex(({ name }) => name === stage));
  const nameOf = ({ model, id }) => (models.length > 1 ? `${model} / ${id}` : id);

  syncList(find("ul", panel), devices, {
    template: "#device-template",
    key: ({ host, name }) => joined(host, name),
    update(element, device) {
      const used = device.workers.reduce((sum, worker) => sum + worker.peak_bytes, 0);
      fill(element, { h3: device.name, ".product": joined(device.product, device.host), ".memory": memoryOf(device, used) });
      showCordon(element, device);
      const keyOf = ({ model, id }) => `${model} ${id}`;
      syncList(find(".stack", element), device.workers, {
        template: "#span-template",
        key: keyOf,
        update(part, worker) {
          part.style.setProperty("--stage", colourOf(worker));
          part.style.width = percent(worker.peak_bytes / (Math.max(device.capacity_bytes, used) || 1));
        },
      });
      syncList(find(".legend", element), device.workers, {
        template: "#legend-template",
        key: keyOf,
        update(entry, worker) {
          entry.style.setProperty("--stage", colourOf(worker));
          fill(entry, { ".name": nameOf(worker), ".size": worker.peak_bytes ? bytes(worker.peak_bytes) : "no job yet" });
        },
      });
    },
  });
}

function memoryOf({ capacity_bytes: capacity, counted_bytes: counted, workers }, used) {
  const measured = workers.length ? `${bytes(used)} at peak` : "no workers";
  return joined(measured, counted && `${bytes(counted)} counted`, capacity && `${bytes(capacity)} in all`);
}

function showCordon(element, { name, host, cordoned }) {
  const [button, action] = [find("button", element), cordoned ? "Uncordon" : "Cordon"];
  find(".badge", element).hidden = !cordoned;
  button.hidden = name === "cpu" || host !== null;
  fill(element, { button: action });
  button.ariaLabel = `${action} ${name}`;
  button.onclick = () => change({ problem: find(".error", panel) }, "devices", name, action.toLowerCase());
}
