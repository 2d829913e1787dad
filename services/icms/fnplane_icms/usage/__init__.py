"""Reports how long each account's instances have held their GPUs."""
