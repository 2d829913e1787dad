"""`fnplane deploy`, `rollback` and `init`: from a description and what the plane has, to a plan, to its steps."""
