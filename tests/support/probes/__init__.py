"""Programs that tests deploy as functions. They run as scripts, and import each other by bare name."""
