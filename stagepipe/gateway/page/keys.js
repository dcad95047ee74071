// The form that asks for a key. One is enough, because the admin key also works as an API key.

import { hasKey, setKey } from "./api.js";
import { fill, find } from "./dom.js";

const form = find("#key-form");
const forget = find("#forget-key");

export function onKeyChange(changed) {
  const change = (key) => {
    setKey(key);
    form.reset();
    changed();
  };
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    change(find("input", form).value.trim());
  });
  forget.addEventListener("click", () => change(null));
}

export function showKeyForm({ needsApiKey, needsAdminKey }) {
  form.hidden = !needsApiKey && !needsAdminKey;
  forget.hidden = !hasKey();
  const forAdmin = `The pipeline and the jobs need the admin key${hasKey() ? ", and the key in use is not it" : ""}.`;
  fill(form, {
    label: needsApiKey ? "This server needs its API key or its admin key." : forAdmin,
    ".error": needsApiKey && hasKey() ? "The server did not accept that key." : "",
  });
}
