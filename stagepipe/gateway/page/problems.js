// Shows why something that the user did has failed, for as long as that is true.

import { setText } from "./dom.js";

export function showProblem(element, error, lead = "") {
  setText(element, error ? `${lead} ${error.message}`.trim() : "");
  element.toggleAttribute("data-passing", Boolean(error?.isPassing || error?.isRefusal));
}

// For when the server is back, or the right key has been given.
export function clearPassingProblems() {
  for (const element of document.querySelectorAll("[data-passing]")) showProblem(element, null);
}
