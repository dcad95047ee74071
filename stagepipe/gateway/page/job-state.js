// Names a job's state as people see it. The API says `failed` of a cancelled job, and `in_progress` of one that waits.

export const hasEnded = (job) => job.status === "completed" || job.status === "failed";

export function stateOf({ status, progress }, { errorCode, isWaiting }) {
  if (status === "completed") return { label: "completed", tone: "good" };
  if (errorCode === "cancelled") return { label: "cancelled", tone: "plain" };
  if (status === "failed") return { label: "failed", tone: "bad" };
  if (isWaiting) return { label: "waiting", tone: "warn" };
  if (status === "queued") return { label: "queued", tone: "plain" };
  return { label: `running ${progress}%`, tone: "active" };
}
