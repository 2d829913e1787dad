"""Which of the console's sessions are live. The console has no store, so its replicas ask here."""
