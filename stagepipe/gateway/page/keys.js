// The form that stands in for a view until it has a key. A key is kept only once the server has accepted it.

import { get, hasKeys, keepKey } from "./api.js";
import { fill, find } from "./dom.js";
import { showProblem } from "./problems.js";
import { forget } from "./storage.js";

const ROLES = {
  api: { name: "API key", text: "Your results are kept on the server, and your key finds them.", probe: "v1/models" },
  admin: { name: "Admin key", text: "Operate shows and changes the whole server.", probe: "admin/status" },
};

const form = find("#key-form");
const input = find("input", form);
const problem = find(".error", form);
let wanted = null;

export function onKeyAccepted(accepted) {
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const [role, key] = [wanted, input.value.trim()];
    showProblem(problem, null);
    try {
      await get(ROLES[role].probe, { key });
      keepKey(role, key);
      form.reset();
      accepted();
    } catch (error) {
      showProblem(problem, error.isRefusal ? new Error("The server did not accept that key.") : error);
      input.select();
    }
  });
}

// With no role, no key is wanted.
export function askForKey(role) {
  find("#forget-keys").hidden = !hasKeys();
  if (role === wanted) return;
  wanted = role;
  form.hidden = !role;
  form.reset();
  showProblem(problem, null);
  if (!role) return;
  fill(form, { label: ROLES[role].name, ".why": ROLES[role].text });
  input.focus();
}

// The reload drops every result that was fetched with the key.
find("#forget-keys").addEventListener("click", () => {
  forget("keys");
  forget("draft");
  location.reload();
});
