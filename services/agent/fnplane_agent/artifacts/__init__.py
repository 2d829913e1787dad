"""Downloads artifacts (a function's or a task's models and resources), and caches them for later instances."""
