"""Function secrets. Their values are stored in `ess`, and this service stores only their names.

Each version has a copy of its secrets, which its instances read. The function has a record of its current values and
of the values that have been replaced, from which a version's copy is brought up to date.
"""
