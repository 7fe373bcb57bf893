"""Running a study: its jobs, their cache keys, and the processes that execute them."""
