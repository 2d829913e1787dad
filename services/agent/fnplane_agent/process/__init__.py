"""The runtime in which an instance is a process group on this machine, with no isolation."""
