"""`fnplane backup` and `fnplane restore`. They copy rows and not records, so they need not migrate either store."""
