// Updates in place, so that a refresh leaves focus, selections and half-typed values alone.

export const find = (selector, within = document) => within.querySelector(selector);

export function setText(element, text) {
  if (element.textContent !== String(text)) element.textContent = text;
}

export function fill(element, textBySelector) {
  for (const [selector, text] of Object.entries(textBySelector)) setText(find(selector, element), text);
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
      element = document.importNode(find(template).content.firstElementChild, true);
      element.dataset.key = name;
      create?.(element, item);
    }
    // Moving an element takes its focus away.
    if (list.children[index] !== element) list.insertBefore(element, list.children[index] ?? null);
    update?.(element, item, index);
  });
}

// Resolves to null if the user declines, or else to whether `option` was ticked.
export function confirmAction({ title, text, action, option = "" }) {
  const dialog = find("#confirm");
  fill(dialog, { h2: title, p: text, "label span": option, ".primary": action });
  find("label", dialog).hidden = !option;
  find("form", dialog).reset();
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue ? { ticked: find("input", dialog).checked } : null);
  });
}
