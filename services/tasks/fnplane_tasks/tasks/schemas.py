"""Requests and replies of the task routes."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Annotated, Any, Self
from uuid import UUID, uuid5

from pydantic import ConfigDict, Field, JsonValue, model_validator

from fnplane_core.artifacts import artifacts_of, check_artifacts
from fnplane_core.clients.icms import WorkloadView
from fnplane_core.definitions import NamedSecrets, check_program, without_blanks
from fnplane_core.wire import Wire
from fnplane_core.workloads import InstanceState, spans_nodes
from fnplane_tasks.definition import Definition, GpuSpecification, Strategy
from fnplane_tasks.store import Status, Task, TaskResult


class NewGpuSpecification(GpuSpecification):
    _blank_is_absent = model_validator(mode="before")(without_blanks)


class NewTask(Definition):
    model_config = ConfigDict(extra="ignore")

    gpu_specification: NewGpuSpecification
    result_handling_strategy: Strategy = Strategy.UPLOAD
    secrets: NamedSecrets | None = None

    _blank_is_absent = model_validator(mode="before")(without_blanks)

    @model_validator(mode="after")
    def _is_an_image_or_a_chart(self) -> Self:
        where = self.gpu_specification
        if bool(self.container_image) == bool(self.helm_chart):
            raise ValueError("exactly one of containerImage and helmChart is required")
        if self.helm_chart and (self.container_args or self.container_environment or where.volumes):
            raise ValueError("helmChart cannot be given with containerArgs, containerEnvironment or volumes")
        if self.helm_chart and (self.models or self.resources):
            raise ValueError("helmChart cannot be given with models or resources in this version of fnplane")
        if not self.helm_chart and (where.configuration or where.helm_validation_policy):
            raise ValueError("configuration and helmValidationPolicy are only for tasks with a helmChart")
        if not self.helm_chart and spans_nodes(where.instance_type or ""):
            raise ValueError("an instanceType that spans nodes is only for tasks with a helmChart")
        return self

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        check_program(self.container_image, self.container_args, self.container_environment or [], ("NVCF_", "NVCT_"))
        check_artifacts(artifacts_of(self.models, self.resources))
        grace_is_given = "termination_grace_period_duration" in self.model_fields_set
        if grace_is_given and self.termination_grace_period_duration > (self.max_runtime_duration or timedelta.max):
            raise ValueError("terminationGracePeriodDuration must not be longer than maxRuntimeDuration")
        if self.results_location and not self.uploads:
            raise ValueError("resultsLocation needs the resultHandlingStrategy UPLOAD")
        if self.gpu_specification.volumes and self.is_process:
            raise ValueError("gpuSpecification.volumes: only containers have volumes")
        return self

    def to_definition(self, gpu: str, instance_type: str) -> Definition:
        where = GpuSpecification.of_request(self.gpu_specification, gpu=gpu, instance_type=instance_type)
        grace = min(self.termination_grace_period_duration, self.max_runtime_duration or timedelta.max)
        return Definition.of_request(
            self,
            gpu_specification=where.model_dump(),
            termination_grace_period_duration=grace,
            **{name: None for name, value in self if value == [] or name == "image_registries"},
        )


class HealthInfo(Wire):
    gpu: str
    backend: str
    instance_type: str
    error: str


class TaskInstance(Wire):
    instance_id: str
    task_id: UUID
    nca_id: str
    instance_type: str
    gpu: str
    backend: str
    location: str
    instance_state: InstanceState
    icms_request_id: UUID
    instance_created_at: datetime
    instance_updated_at: datetime

    @classmethod
    def all_of(cls, task: Task, fleet: list[WorkloadView]) -> Iterator[Self]:
        where = task.definition.gpu_specification
        for instance in (instance for workload in fleet for instance in workload.instances):
            yield cls(
                instance_id=instance.id,
                task_id=task.id,
                nca_id=task.account,
                instance_type=where.instance_type,
                gpu=where.gpu,
                backend=instance.backend,
                location=instance.location,
                instance_state=instance.shown_state,
                icms_request_id=task.id,
                instance_created_at=instance.created_at,
                instance_updated_at=instance.updated_at,
            )


class TaskView(Definition):
    id: UUID
    nca_id: str
    status: Status
    created_at: datetime
    last_updated_at: datetime | None = None
    last_heartbeat_at: datetime | None = None
    percent_complete: int | None = None
    health_info: HealthInfo | None = None
    results_pending: bool
    """More results may come. That can be so after its end, until its files have been stored."""
    results_error: str | None = None
    """Why some of its files are not stored. While results are pending, that is being retried."""
    secrets: list[str] | None = None
    """Names only."""
    instances: list[TaskInstance] | None = None

    @classmethod
    def of(cls, task: Task, fleet: list[WorkloadView] | None = None, *, with_secrets: bool = False) -> Self:
        where, error = task.definition.gpu_specification, task.changes[-1].error if task.changes else task.waiting
        place: dict[str, Any] = {"gpu": where.gpu, "backend": where.backend or "", "instance_type": where.instance_type}
        return cls(
            **dict(task.definition),
            id=task.id,
            nca_id=task.account,
            status=task.status,
            created_at=task.created_at,
            last_updated_at=task.updated_at,
            last_heartbeat_at=task.heard_at,
            percent_complete=100 if task.status is Status.COMPLETED else task.latest.percent if task.latest else None,
            health_info=HealthInfo(**place, error=error) if error else None,
            results_pending=task.results_pending,
            results_error=task.storage_error,
            secrets=(task.secret_names or None) if with_secrets else None,
            instances=None if fleet is None else list(TaskInstance.all_of(task, fleet)),
        )


class EventView(Wire):
    event_id: UUID
    task_id: UUID
    nca_id: str
    message: str
    created_at: datetime

    @classmethod
    def all_of(cls, task: Task) -> Iterator[Self]:
        before = Status.QUEUED
        for change in task.changes:
            message = f"Changing status from '{before}' to '{change.status}'"
            message += f" with error '{change.error}'" if change.error else ""
            id, before = uuid5(task.id, change.status), change.status
            yield cls(event_id=id, task_id=task.id, nca_id=task.account, message=message, created_at=change.at)


class ResultView(Wire):
    result_id: UUID
    task_id: UUID
    nca_id: str
    name: str
    metadata: dict[str, JsonValue]
    created_at: datetime
    download_url: str | None = None
    """A path, to be fetched with the same credential."""
    part: int | None = None
    """From 2 on, for files that did not fit in the result of this name before it."""

    @classmethod
    def of(cls, task: Task, result: TaskResult, path: str) -> Self:
        return cls(
            result_id=result.id,
            task_id=task.id,
            nca_id=task.account,
            name=result.name,
            metadata=result.facts,
            created_at=result.created_at,
            download_url=f"{path}/{result.id}/content" if result.has_archive else None,
            part=result.part if result.part > 1 else None,
        )


class OneTask(Wire):
    task: TaskView


class Paged(Wire):
    """These two come only when more follows."""

    limit: int | None = None
    cursor: str | None = None


class TaskList(Paged):
    tasks: list[TaskView]


class EventList(Paged):
    events: list[EventView]


class ResultList(Paged):
    results: list[ResultView]
    results_pending: bool


class TaskIds(Wire):
    task_ids: Annotated[list[UUID], Field(min_length=1, max_length=1000)]


class Summary(Wire):
    id: UUID
    name: str
    status: Status


class Summaries(Wire):
    nca_id: str
    tasks: list[Summary]
