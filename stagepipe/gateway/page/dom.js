// Updates in place, so that a refresh leaves focus, selections and half-typed values alone.

export const find = (selector, within = document) => within.querySelector(selector);

export function setText(element, text) {
  if (element.textContent !== String(text)) element.textContent = text;
}

export function fill(element, textBySelector) {
  for (const [selector, text] of Object.entries(textBySelector)) setText(find(selector, element), text);
}

export function setBadge(element, { label, tone }) {
  setText(element, label);
  element.dataset.tone = tone;
}

export function setIcon(svg, name) {
  const use = find("use", svg);
  if (use.getAttribute("href") !== `#icon-${name}`) use.setAttribute("href", `#icon-${name}`);
}

export function setValue(control, value) {
  if (control.value !== String(value)) control.value = value;
}

// Gives `list` one copy of a template for each item. `create` runs once for a key, `update` every time.
export function syncList(list, items, { template, key, create, update }) {
  const wanted = new Map(items.map((item, index) => [String(key(item, index)), item]));
  const kept = new Map();
  for (const child of [...list.children]) {
    if (wanted.has(child.dataset.key)) kept.set(child.dataset.key, child);
    else child.remove();
  }
  [...wanted].forEach(([name, item], index) => {
    let element = kept.get(name);
    if (!element) {
      const selector = typeof template === "function" ? template(item) : template;
      element = document.importNode(find(selector).content.firstElementChild, true);
      element.dataset.key = name;
      create?.(element, item);
    }
    // Moving an element takes its focus away.
    if (list.children[index] !== element) list.insertBefore(element, list.children[index] ?? null);
    update?.(element, item, index);
  });
}

// Each option is a value and its label.
export function syncOptions(select, options) {
  syncList(select, options, {
    template: "#option-template",
    key: ([value]) => value,
    create: (option, [value]) => (option.value = value),
    update: (option, [, label]) => setText(option, label),
  });
}
