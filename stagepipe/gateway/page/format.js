// Numbers and times as people read them, and each stage's colour.

const STAGE_COLOURS = 5;

export const stageColour = (index) => `var(--stage-${index % STAGE_COLOURS})`;

export const percent = (share) => `${Math.round(100 * share)}%`;

export const count = (amount, noun) => `${amount} ${noun}${amount === 1 ? "" : "s"}`;

export function duration(seconds) {
  if (seconds <= 0) return "0 s";
  if (seconds < 0.9995) return `${Math.max(1, Math.round(1000 * seconds))} ms`;
  if (seconds < 100) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  if (seconds < 6000) return `${(seconds / 60).toFixed(seconds < 600 ? 1 : 0)} min`;
  return `${(seconds / 3600).toFixed(1)} h`;
}

export function bytes(size) {
  const units = ["B", "KiB", "MiB", "GiB"];
  const power = Math.min(Math.floor(Math.log2(size || 1) / 10), units.length - 1);
  const scaled = size / 1024 ** power;
  return `${scaled.toFixed(power && scaled < 10 ? 1 : 0)} ${units[power]}`;
}

export const number = (value) => value.toLocaleString();

// The time alone if that is today.
export function moment(seconds) {
  const date = new Date(1000 * seconds);
  const isToday = date.toDateString() === new Date().toDateString();
  return date.toLocaleString([], isToday ? { timeStyle: "short" } : { dateStyle: "medium", timeStyle: "short" });
}

// The parts that have a value, on one line.
export const joined = (...parts) => parts.filter(Boolean).join(" · ");
