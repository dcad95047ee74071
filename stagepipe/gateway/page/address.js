// What is being looked at lives in the URL's fragment, so that a reload, a link and the Back button all work.

import { withQuery } from "./api.js";

const JOB_ID = /^[a-z]+_[0-9a-f]{38}$/;
const PARAMETERS = { job: JOB_ID, output: /^\d$/, after: JOB_ID, status: /^(queued|in_progress|completed|failed)$/ };

export function address() {
  const [view, query] = location.hash.slice(1).split("?");
  const given = [...new URLSearchParams(query)].filter(([name]) => Object.hasOwn(PARAMETERS, name));
  const valid = given.filter(([name, value]) => PARAMETERS[name].test(value));
  return { view: view === "operate" ? view : "create", ...Object.fromEntries(valid) };
}

// A change to null takes that parameter away.
export function linkTo(changes) {
  const { view, ...parameters } = { ...address(), ...changes };
  return withQuery(`#${view}`, parameters);
}

export function goTo(changes) {
  location.hash = linkTo(changes);
}
