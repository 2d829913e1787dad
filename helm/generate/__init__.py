"""The files that are made from the code. `python -m helm.generate` writes them, and a test finds stale ones."""
