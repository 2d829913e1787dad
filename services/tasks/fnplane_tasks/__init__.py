"""The `tasks` service: it runs batch tasks, which are workloads that run once to completion."""
