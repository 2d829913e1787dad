"""The fields that define a task, declared once for the request, the store and the response."""

from datetime import timedelta
from typing import Annotated

from pydantic import Field, PlainSerializer

from fnplane_contracts.artifacts import ArtifactEntry
from fnplane_contracts.base import Duration, ExtensibleModel, Text
from fnplane_contracts.charts import Chart, ChartPolicy, Values
from fnplane_contracts.definitions import Description, Program, Tags
from fnplane_contracts.enums import CaseInsensitiveEnum
from fnplane_contracts.workloads import Mounts


def format_duration(duration: timedelta) -> str:
    """Format a duration in ISO 8601 as NVCF does, with hours as the largest unit: three days are PT72H."""
    minutes, seconds = divmod(duration.total_seconds(), 60)
    parts = zip((*divmod(minutes, 60), seconds), "HMS", strict=True)
    return "PT" + "".join(f"{f'{amount:f}'.rstrip('0').rstrip('.')}{unit}" for amount, unit in parts if amount)


TaskDuration = Annotated[
    Duration, Field(ge=timedelta(milliseconds=1)), PlainSerializer(format_duration, when_used="json")
]
ShortString = Annotated[str, Field(max_length=128)]


class ResultHandlingStrategy(CaseInsensitiveEnum):
    """Whether the files that a task writes are discarded or uploaded."""

    NONE = "NONE"
    UPLOAD = "UPLOAD"


class TaskGpuSpecification(ExtensibleModel):
    """The GPUs that a task needs, and where it may run."""

    gpu: ShortString
    """The GPU model, such as `H100`."""
    instance_type: ShortString
    """The instance type, which sets the number of GPUs."""
    backend: ShortString | None = None
    """The cluster group to run on."""
    clusters: list[ShortString] | None = None
    """The names of the clusters that the task may run on."""
    regions: list[ShortString] | None = None
    """The regions that the task may run in."""
    attributes: list[ShortString] | None = None
    """The cluster attributes (labels such as `AccountIsolation`) that a cluster must have to run the task."""
    volumes: Mounts | None = None
    """The cluster's volumes to mount in the container."""
    configuration: Values | None = None
    """The Helm values for the task's chart."""
    helm_validation_policy: ChartPolicy | None = None
    """The validation rules that the task's Helm chart must pass, and any extra object types that it may create."""


class TaskArtifact(ArtifactEntry):
    """A model, or another set of files (a resource), that is downloaded before the task starts."""

    name: Annotated[str, Field(max_length=256)]
    """The name of the model or resource."""
    version: Annotated[Text, Field(min_length=1, max_length=256)]
    """The version of the model or resource."""
    uri: Annotated[str, Field(pattern=r"^[!-~]+$", max_length=2048)]
    """The URI from which the model or resource is downloaded."""


class TaskDefinition(Program):
    """What a task runs, where it may run, and for how long."""

    reserved_prefixes = ("NVCF_", "NVCT_")

    description: Description | None = None
    """A description of the task."""
    tags: Tags | None = None
    """Labels for the task."""
    gpu_specification: TaskGpuSpecification
    """The GPUs that the task needs, and where it may run."""
    image_registries: list[str] | None = None
    """The registries that host the container images of the task's Helm chart.

    fnplane fills in this field when it validates the chart, and ignores a value in a request.
    """
    image_digest: str | None = None
    """The digest that the tag in `containerImage` named when the task was submitted. The task runs that image.

    It is absent if the control plane could not ask the registry. fnplane ignores a value in a request.
    """
    models: list[TaskArtifact] | None = None
    """The models to download before the task starts."""
    resources: list[TaskArtifact] | None = None
    """The resources (sets of files other than models) to download before the task starts."""
    max_runtime_duration: TaskDuration | None = None
    """How long the task may run, as an ISO 8601 duration. Unlimited if absent.

    The time counts from the task's launch, and starts again at its first progress report.
    """
    max_queued_duration: TaskDuration = timedelta(hours=72)
    """How long the task may wait to be launched, in ISO 8601, including the time to pull its image."""
    termination_grace_period_duration: TaskDuration = timedelta(hours=1)
    """The time between SIGTERM and SIGKILL when the task is stopped, in ISO 8601."""
    result_handling_strategy: ResultHandlingStrategy = ResultHandlingStrategy.NONE
    """Whether the task's files are stored (`UPLOAD`) or discarded (`NONE`). A new task defaults to `UPLOAD`."""
    results_location: Annotated[str, Field(pattern=r"^\w[\w.-]*(/\w[\w.-]*){1,2}$", max_length=256)] | None = None
    """A label for the task's output files.

    Despite its name, it does not choose where the files go. They are always stored by the control plane.
    """

    @property
    def uploads(self) -> bool:
        return self.result_handling_strategy is ResultHandlingStrategy.UPLOAD

    @property
    def chart(self) -> Chart | None:
        if self.helm_chart is None:
            return None
        return Chart(
            url=self.helm_chart,
            configuration=self.gpu_specification.configuration or {},
            policy=self.gpu_specification.helm_validation_policy or ChartPolicy(),
            registries=self.image_registries or [],
        )
