"""Reads a supervised process's log as the agent does."""

from fnplane_agent.logs.lines import assemble_lines
from fnplane_agent.logs.masking import SecretMasker
from fnplane_agent.runtimes.process import log


def follow_process_log(home, is_running, position, last=None):
    """Follow the log of an instance that runs as a plain process, and yield its lines as the agent reads them.

    `home` is the directory in which the log is written. No secrets are masked.
    """
    return assemble_lines(log.follow(home, is_running, position, last), SecretMasker(), position)
