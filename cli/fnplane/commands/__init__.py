"""The command-line interface, with one module for each command group.

Each command imports its implementation only when it runs. This keeps start-up fast, and keeps the services and
Unix-only modules out of the commands that only use the client, which also run on Windows and macOS.
"""
