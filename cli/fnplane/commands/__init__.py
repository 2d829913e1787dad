"""The command-line interface, with one module for each command group.

Each command imports its implementation only when it runs, which keeps start-up fast. It also means that the commands
that only call the API never import the services or any Unix-only module, so those commands work on Windows and macOS
too.
"""
