// Asks the server for a change, such as a pool's size.

import { post, withQuery } from "../api.js";
import { refresh } from "../poll.js";
import { showProblem } from "../problems.js";

// With no `model` it is for all. A failure is shown in `problem`. Resolves to whether the change was made.
export async function change({ problem, model }, kind, name, action, fields = {}) {
  showProblem(problem, null);
  try {
    await post(withQuery(`admin/${kind}/${encodeURIComponent(name)}/${action}`, { model }), new URLSearchParams(fields));
    return true;
  } catch (error) {
    showProblem(problem, error, `Could not ${action} ${name}:`);
    return false;
  } finally {
    refresh();
  }
}
