// Asks before a step that is costly or cannot be undone.

import { fill, find } from "./dom.js";

const dialog = find("#confirm");

// Resolves to whether the dialog was closed with a button that has a value.
export function isAccepted(modal) {
  modal.returnValue = "";
  modal.showModal();
  return new Promise((resolve) => (modal.onclose = () => resolve(Boolean(modal.returnValue))));
}

// Resolves to null if the user declines, or else to whether `option` was ticked.
export async function confirmAction({ title, text, action, option = "" }) {
  fill(dialog, { h2: title, p: text, "label span": option, ".primary": action });
  find("label", dialog).hidden = !option;
  find("form", dialog).reset();
  return (await isAccepted(dialog)) ? { ticked: find("input", dialog).checked } : null;
}
