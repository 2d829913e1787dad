"""`fnplane backup` and `fnplane restore`.

Both copy raw rows and not decoded records, so neither the source store nor the target store has to be migrated.
"""
