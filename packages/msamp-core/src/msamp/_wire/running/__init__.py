"""Running a plan: schedulers, transports, and the handle of a call."""
