"""Implements `fnplane backup` and `fnplane restore`.

Both commands copy database rows as they are, without decoding them into this release's record classes. So neither the
source store nor the target store has to be migrated first.
"""
