// Requests to the gateway. Paths are relative, so that the page works behind a prefix.

const KEY_ITEM = `stagepipe key ${location.pathname}`;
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

  get isPassing() {
    return this.status === 0 || this.status >= 500;
  }
}

const unreachable = () => new ApiError(0, "The server cannot be reached.");

// Where the browser blocks storage, the key lasts until the next reload.
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

let key = withStorage((storage) => storage.getItem(KEY_ITEM));

export const hasKey = () => Boolean(key);

export function setKey(value) {
  key = value;
  withStorage((storage) => (value ? storage.setItem(KEY_ITEM, value) : storage.removeItem(KEY_ITEM)));
}

// A header takes one character for each byte.
const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

// A seed has 64 bits, which a number would round.
const parse = (text) => JSON.parse(text, (name, value, context) => (name === "seed" && context?.source) || value);

async function errorOf(reply) {
  const detail = (await reply.json().catch(() => null))?.error;
  const wait = reply.headers.get("Retry-After");
  const advice = wait ? ` (retry in ${wait} s)` : "";
  const message = `Error ${reply.status}: ${detail?.message ?? "no reason given"}${advice}`;
  return new ApiError(reply.status, message, detail?.param);
}

async function request(path, read, { alsoAccept, ...options } = {}) {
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

export const get = (path, options) =>
  request(path, readJson, { signal: AbortSignal.timeout(REPLY_TIMEOUT_MS), ...options });

export const post = (path, fields = {}) =>
  request(path, readJson, { method: "POST", body: new URLSearchParams(fields) });

export const postForFile = (path, fields, signal) =>
  request(path, async (reply) => ({ file: await reply.blob(), headers: reply.headers }), {
    method: "POST",
    body: new URLSearchParams(fields),
    signal,
  });

export const download = (path, signal) => request(path, (reply) => reply.blob(), { signal });

// EventSource cannot send a key.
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
