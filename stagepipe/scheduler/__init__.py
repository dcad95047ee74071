"""The scheduler holds policy and state, with no I/O. `Scheduler.handle(event, now)` returns commands."""
