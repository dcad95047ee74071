// The list of adapters that a job is to use, each with its strength.

import { find, setText, setValue, syncList, syncOptions } from "../dom.js";

const box = find("#adapters");
const picker = find("select", box);

// `chosen` is changed in place, and then `changed` is called.
export function showAdapters(model, chosen, changed) {
  const others = model.loras.filter((name) => !chosen.some((adapter) => adapter.name === name));
  box.hidden = !model.loras.length && !chosen.length;
  picker.disabled = !others.length || chosen.length >= model.limits.max_loras;
  syncOptions(picker, others.map((name) => [name, name]));
  const add = find(".add", box);
  add.disabled = picker.disabled;
  add.onclick = () => {
    chosen.push({ name: picker.value, scale: "1" });
    changed();
    find("li:last-child input", box).focus();
  };
  syncList(find("ul", box), chosen, {
    template: "#adapter-template",
    key: ({ name, expert }) => JSON.stringify([name, expert]),
    update(row, adapter, index) {
      const [scale, remove] = [find("input", row), find("button", row)];
      setText(find(".name", row), adapter.expert ? `${adapter.name} (${adapter.expert})` : adapter.name);
      scale.ariaLabel = `Strength of ${adapter.name}`;
      setValue(scale, adapter.scale);
      scale.oninput = () => (adapter.scale = scale.value);
      remove.ariaLabel = `Remove ${adapter.name}`;
      remove.onclick = () => {
        chosen.splice(index, 1);
        changed();
        picker.focus();
      };
    },
  });
}

// A job lists an adapter once for each expert that it has a file for, and a request names it once.
export function adaptersOf(job) {
  const isWhole = (one) => job.lora.filter(({ name, scale }) => name === one.name && scale === one.scale).length > 1;
  const rows = job.lora.map((one) => ({ ...one, scale: String(one.scale), expert: isWhole(one) ? null : one.expert }));
  return [...new Map(rows.map((row) => [JSON.stringify(row), row])).values()];
}
