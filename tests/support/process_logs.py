"""Reads a supervised process's log as the agent does."""

from fnplane_agent.logs.lines import assemble_lines
from fnplane_agent.logs.masking import SecretMasker
from fnplane_agent.runtimes.process import log


def follow_process_log(home, is_running, position, last=None):
    """Follow the log that a process's supervisor writes in `home`, as the agent does, with no secrets to mask."""
    return assemble_lines(log.follow(home, is_running, position, last), SecretMasker(), position)
