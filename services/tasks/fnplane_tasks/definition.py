"""What defines a task. One declaration serves the request, the store and the reply."""

from datetime import timedelta
from typing import Annotated

from pydantic import Field, PlainSerializer

from fnplane_core.charts import Chart, ChartPolicy, ChartUrl, Values
from fnplane_core.definitions import Args, Description, Image, Tags, Variable, WorkloadName
from fnplane_core.telemetries import Telemetries
from fnplane_core.wire import Choice, Document, Duration, Text
from fnplane_core.workloads import PROCESS_SCHEME, Mounts


def in_hours(duration: timedelta) -> str:
    """As NVCF writes a duration: three days are PT72H."""
    minutes, seconds = divmod(duration.total_seconds(), 60)
    parts = zip((*divmod(minutes, 60), seconds), "HMS", strict=True)
    return "PT" + "".join(f"{f'{amount:f}'.rstrip('0').rstrip('.')}{unit}" for amount, unit in parts if amount)


Period = Annotated[Duration, Field(ge=timedelta(milliseconds=1)), PlainSerializer(in_hours, when_used="json")]
Word = Annotated[str, Field(max_length=128)]


class Strategy(Choice):
    NONE = "NONE"
    UPLOAD = "UPLOAD"


class GpuSpecification(Document):
    gpu: Word
    instance_type: Word
    backend: Word | None = None
    clusters: list[Word] | None = None
    regions: list[Word] | None = None
    attributes: list[Word] | None = None
    volumes: Mounts | None = None
    configuration: Values | None = None
    helm_validation_policy: ChartPolicy | None = None


class Download(Document):
    name: Annotated[str, Field(max_length=256)]
    version: Annotated[Text, Field(min_length=1, max_length=256)]
    uri: Annotated[str, Field(pattern=r"^[!-~]+$", max_length=2048)]


class Definition(Document):
    name: WorkloadName
    description: Description | None = None
    tags: Tags | None = None
    gpu_specification: GpuSpecification
    container_image: Image | None = None
    helm_chart: ChartUrl | None = None
    image_registries: list[str] | None = None
    """Those that a chart's images named when it was validated."""
    container_args: Args | None = None
    container_environment: list[Variable] | None = None
    models: list[Download] | None = None
    resources: list[Download] | None = None
    max_runtime_duration: Period | None = None
    max_queued_duration: Period = timedelta(hours=72)
    termination_grace_period_duration: Period = timedelta(hours=1)
    result_handling_strategy: Strategy = Strategy.NONE
    """A new task has its own default."""
    results_location: Annotated[str, Field(pattern=r"^\w[\w.-]*(/\w[\w.-]*){1,2}$", max_length=256)] | None = None
    """Only a label: results stay with the plane."""
    telemetries: Telemetries | None = None

    @property
    def is_process(self) -> bool:
        return (self.container_image or "").startswith(PROCESS_SCHEME)

    @property
    def uploads(self) -> bool:
        return self.result_handling_strategy is Strategy.UPLOAD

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
