"""Helm charts as workloads: a chart's location, its values, and its validation policy."""

from typing import Annotated
from uuid import UUID

from pydantic import Field, JsonValue

from fnplane_contracts.base import ExtensibleModel
from fnplane_contracts.enums import CaseInsensitiveEnum

RELEASE_NAME = "mini-service"
"""The Helm release name of every chart.

It is fixed so that a chart's objects have the same names during validation as when the chart runs.
"""

ChartUrl = Annotated[str, Field(pattern=r"^(oci|https?)://\S+$", max_length=2048)]
Values = dict[str, JsonValue]
_Word = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9.-]*$", max_length=253)]


class ChartPolicyName(CaseInsensitiveEnum):
    """The set of rules that a chart is validated against."""

    DEFAULT = "Default"
    UNRESTRICTED = "Unrestricted"


class ExtraType(ExtensibleModel):
    """A Kubernetes object type that a chart may create in addition to the default ones."""

    group: _Word
    """The type's API group."""
    version: _Word
    """The API version of this Kubernetes object type, such as `v1`."""
    kind: _Word
    """The Kubernetes `kind` of this object type."""

    def __str__(self) -> str:
        return f"{self.group}/{self.version}.{self.kind}"


ExtraTypes = Annotated[list[ExtraType], Field(max_length=64)]


class ChartPolicy(ExtensibleModel):
    """The rules that a chart is validated against. NVCF calls this `helmValidationPolicy`."""

    name: ChartPolicyName = ChartPolicyName.DEFAULT
    """The set of rules to apply."""
    extra_kubernetes_types: ExtraTypes = Field(default_factory=list)
    """Additional Kubernetes object types that the chart may create."""

    def excess_over(self, allowed: "ChartPolicy") -> list[str]:
        """Return a description of each permission that this chart policy asks for and `allowed` does not grant.

        A chart policy says what a Helm chart may contain, and `allowed` is the policy that a cluster permits. A policy
        can ask for two kinds of permission: extra Kubernetes object types, and the looser validation rules named
        `Unrestricted`.
        """
        allowed_types = set(map(str, allowed.extra_kubernetes_types))
        types = [f"the type {it}" for it in self.extra_kubernetes_types if str(it) not in allowed_types]
        too_permissive = self.name is ChartPolicyName.UNRESTRICTED and allowed.name is not ChartPolicyName.UNRESTRICTED
        return [f"the policy {self.name}", *types] if too_permissive else types


class Chart(ExtensibleModel):
    """A Helm chart to run, with its values and its validation policy."""

    url: str
    """The chart's `oci://`, `https://` or `http://` URL."""
    service_name: str | None = None
    """The name of the Kubernetes Service that receives calls. A task has none."""
    configuration: Values = Field(default_factory=dict)
    """The Helm values to render the chart with."""
    policy: ChartPolicy = ChartPolicy()
    """The rules that the chart is validated against."""
    registries: list[str] = Field(default_factory=list)
    """The registries that host the chart's images, as found when the chart was validated.

    The chart's instances are given the account's pull credentials for these registries.
    """


def task_values(account: str, task_id: UUID, name: str) -> Values:
    """Return the Helm values that fnplane sets for a task's chart. They override the user's values."""
    return {
        "nvctNcaId": account,
        "nvctTaskId": str(task_id),
        "nvctTaskName": name,
        "nvctResultsDir": "/var/task/results",
        "nvctProgressFilePath": "/var/task/results/progress",
    }


def host_of(url: str) -> str:
    """Return a URL's host, with its port if it has one."""
    return url.split("://", 1)[-1].partition("/")[0]
