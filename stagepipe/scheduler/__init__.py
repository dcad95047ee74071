"""Policy and state, with no I/O: `Scheduler.handle(event, now)` returns the commands to carry out."""
