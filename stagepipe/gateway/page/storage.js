// Values that last as long as the tab. Each path prefix has its own, since it may be another server.

const itemOf = (name) => `stagepipe ${name} ${location.pathname}`;

// Where the browser blocks storage, the page goes on without it.
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

export const recall = (name) => withStorage((storage) => JSON.parse(storage.getItem(itemOf(name))));

export const remember = (name, value) => withStorage((storage) => storage.setItem(itemOf(name), JSON.stringify(value)));

export const forget = (name) => withStorage((storage) => storage.removeItem(itemOf(name)));
