"""Function secrets. Their values live in `ess`; only their names are kept here."""
