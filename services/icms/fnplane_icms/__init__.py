"""The `icms` service, which tracks clusters and their capacity, and places instances on them."""
