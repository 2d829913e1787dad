"""Runs parts of one server in child processes, as `--workers` does.

The parent process is called the supervisor. This package starts and replaces its children, lets them share its ports,
carries requests between them, and adds up their metrics.
"""
