"""The enumerations that the `fnplane` command needs at start-up. This module must not import pydantic."""

from enum import StrEnum
from typing import Self


class CaseInsensitiveEnum(StrEnum):
    """A string enumeration whose values are parsed case-insensitively."""

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        return next((member for member in cls if member.lower() == str(value).lower()), None)


class RuntimeKind(CaseInsensitiveEnum):
    """A way in which an agent runs instances."""

    PROCESS = "process"
    DOCKER = "docker"
    KUBERNETES = "kubernetes"


class BundleRuntime(CaseInsensitiveEnum):
    """How an uploaded folder runs: as a plain process on a host, or in a container on Docker or Kubernetes."""

    PROCESS = "process"
    CONTAINER = "container"
