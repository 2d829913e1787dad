"""A Helm chart as a workload: where it is, its values, and the policy that it is held to."""

from typing import Annotated
from uuid import UUID

from pydantic import Field, JsonValue

from fnplane_core.wire import Choice, Document

RELEASE = "mini-service"
"""Every chart is rendered under this name, so that its objects have the same names when validated and when run."""

ChartUrl = Annotated[str, Field(pattern=r"^(oci|https?)://\S+$", max_length=2048)]
Values = dict[str, JsonValue]
_Word = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9.-]*$", max_length=253)]


class PolicyName(Choice):
    DEFAULT = "Default"
    UNRESTRICTED = "Unrestricted"


class ExtraType(Document):
    group: _Word
    version: _Word
    kind: _Word

    def __str__(self) -> str:
        return f"{self.group}/{self.version}.{self.kind}"


ExtraTypes = Annotated[list[ExtraType], Field(max_length=64)]


class ChartPolicy(Document):
    """NVCF's `helmValidationPolicy`."""

    name: PolicyName = PolicyName.DEFAULT
    extra_kubernetes_types: ExtraTypes = Field(default_factory=list)

    def beyond(self, allowed: "ChartPolicy") -> list[str]:
        """What this asks for that a cluster's operator has not allowed."""
        known = set(map(str, allowed.extra_kubernetes_types))
        types = [f"the type {it}" for it in self.extra_kubernetes_types if str(it) not in known]
        too_free = self.name is PolicyName.UNRESTRICTED and allowed.name is not PolicyName.UNRESTRICTED
        return [f"the policy {self.name}", *types] if too_free else types


class Chart(Document):
    url: str
    service_name: str | None = None
    """The Service that takes calls. A task has none."""
    configuration: Values = Field(default_factory=dict)
    policy: ChartPolicy = ChartPolicy()
    registries: list[str] = Field(default_factory=list)
    """Those that its images named when it was validated. Its instances get the account's credentials for these."""


def task_values(account: str, task_id: UUID, name: str) -> Values:
    """What a task's chart is rendered with, over the user's own values."""
    return {
        "nvctNcaId": account,
        "nvctTaskId": str(task_id),
        "nvctTaskName": name,
        "nvctResultsDir": "/var/task/results",
        "nvctProgressFilePath": "/var/task/results/progress",
    }


def host_of(url: str) -> str:
    """With its port."""
    return url.split("://", 1)[-1].partition("/")[0]
