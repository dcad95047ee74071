// Requests to the gateway. Paths are relative, so that the page works behind a prefix, and keys go only in a header.

import { recall, remember } from "./storage.js";

const REPLY_TIMEOUT_MS = 10_000;

export class ApiError extends Error {
  // A `status` of 0 means that no reply came.
  constructor(status, message, param = null) {
    super(message);
    Object.assign(this, { status, param });
  }

  get isRefusal() {
    return this.status === 401 || this.status === 403;
  }

  // The same request may work later.
  get isPassing() {
    return this.status === 0 || this.status >= 500;
  }
}

const unreachable = () => new ApiError(0, "The server cannot be reached.");

// Each role has a key of its own, so that getting one wrong cannot cost the other.
const keys = recall("keys") ?? {};

export const hasKeys = () => Object.keys(keys).length > 0;

// The admin key also opens the public routes.
export const keyOf = (role) => keys[role] ?? keys.admin;

export const keepKey = (role, key) => remember("keys", Object.assign(keys, { [role]: key }));

// A header takes one character for each byte.
const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

// A seed has 64 bits, which a number would round.
const parse = (text) => JSON.parse(text, (name, value, context) => (name === "seed" && context?.source) || value);

async function errorOf(reply) {
  const detail = (await reply.json().catch(() => null))?.error;
  const wait = reply.headers.get("Retry-After");
  const message = detail?.message ?? `The server answered with status ${reply.status}.`;
  return new ApiError(reply.status, wait ? `${message} (retry in ${wait} s)` : message, detail?.param);
}

async function request(path, read, { key = keyOf(path.startsWith("admin/") ? "admin" : "api"), alsoAccept, ...options }) {
  try {
    const headers = key ? { Authorization: `Bearer ${asBytes(key)}` } : {};
    const reply = await fetch(path, { headers, cache: "no-store", ...options });
    if (!reply.ok && reply.status !== alsoAccept) throw await errorOf(reply);
    return await read(reply);
  } catch (error) {
    throw error instanceof ApiError ? error : unreachable();
  }
}

const readJson = async (reply) => parse(await reply.text());

// Leaves out the parameters that have no value.
export function withQuery(path, parameters) {
  const query = String(new URLSearchParams(Object.entries(parameters).filter(([, value]) => value)));
  return query ? `${path}?${query}` : path;
}

export const get = (path, options) =>
  request(path, readJson, { signal: AbortSignal.timeout(REPLY_TIMEOUT_MS), ...options });

export const post = (path, body) => request(path, readJson, { method: "POST", body });

export const remove = (path) => request(path, readJson, { method: "DELETE" });

// An <img> or a <video> cannot send a key, so each shows a copy that was fetched with this.
export const download = (path, signal) => request(path, (reply) => reply.blob(), { signal });

// EventSource cannot send a key either.
export async function* events(path, signal) {
  const body = await request(path, (reply) => reply.body, { signal });
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw unreachable();
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield parse(line.slice("data: ".length));
    }
  }
}

export const outcomeOf = (promise) => promise.then((value) => ({ value }), (error) => ({ error }));
