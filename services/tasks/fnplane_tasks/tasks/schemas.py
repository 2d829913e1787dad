"""The requests and responses of the task routes."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Annotated, Any, Self
from uuid import UUID, uuid5

from pydantic import ConfigDict, Field, JsonValue, model_validator

from fnplane_contracts.artifacts import check_artifacts
from fnplane_contracts.base import ApiModel
from fnplane_contracts.definitions import NamedSecrets, as_secret_data, without_blanks
from fnplane_contracts.fleet import WorkloadView
from fnplane_contracts.task_definition import ResultHandlingStrategy, TaskDefinition, TaskGpuSpecification
from fnplane_contracts.workloads import InstanceState, spans_nodes
from fnplane_tasks.store import Task, TaskResult, TaskStatus


class NewTaskGpuSpecification(TaskGpuSpecification):
    _blank_is_absent = model_validator(mode="before")(without_blanks)


class NewTask(TaskDefinition):
    model_config = ConfigDict(extra="ignore")

    gpu_specification: NewTaskGpuSpecification
    """The GPUs that the task needs, and where it may run."""
    result_handling_strategy: ResultHandlingStrategy = ResultHandlingStrategy.UPLOAD
    """Whether the files that the task writes are stored (`UPLOAD`) or discarded (`NONE`)."""
    secrets: NamedSecrets | None = None
    """The secrets to give to the task, each with a name and a value."""

    _blank_is_absent = model_validator(mode="before")(without_blanks)

    @model_validator(mode="after")
    def _check_image_or_chart(self) -> Self:
        gpu_spec = self.gpu_specification
        if bool(self.container_image) == bool(self.helm_chart):
            raise ValueError("exactly one of containerImage and helmChart is required")
        if self.helm_chart and (self.container_args or self.container_environment or gpu_spec.volumes):
            raise ValueError("helmChart cannot be given with containerArgs, containerEnvironment or volumes")
        if self.helm_chart and (self.models or self.resources):
            raise ValueError("helmChart cannot be given with models or resources in this version of fnplane")
        if not self.helm_chart and (gpu_spec.configuration or gpu_spec.helm_validation_policy):
            raise ValueError("configuration and helmValidationPolicy are only for tasks with a helmChart")
        if not self.helm_chart and spans_nodes(gpu_spec.instance_type or ""):
            raise ValueError("an instanceType that spans nodes is only for tasks with a helmChart")
        return self

    @model_validator(mode="after")
    def _check_runnable(self) -> Self:
        self.check_command()
        self.check_secret_values(as_secret_data(self.secrets or []))
        check_artifacts(self.artifacts)
        grace_is_given = "termination_grace_period_duration" in self.model_fields_set
        if grace_is_given and self.termination_grace_period_duration > (self.max_runtime_duration or timedelta.max):
            raise ValueError("terminationGracePeriodDuration must not be longer than maxRuntimeDuration")
        if self.results_location and not self.uploads:
            raise ValueError("resultsLocation needs the resultHandlingStrategy UPLOAD")
        if self.gpu_specification.volumes and self.is_process:
            raise ValueError("gpuSpecification.volumes: only containers have volumes")
        return self

    def to_definition(self, gpu: str, instance_type: str) -> TaskDefinition:
        """Convert this request to the task definition that is stored.

        `gpu` and `instance_type` are the requested names as the cluster spells them, because a request may use a
        different letter case. The termination grace period is capped at the task's maximum runtime, and empty lists are
        dropped.
        """
        gpu_spec = TaskGpuSpecification.from_request(self.gpu_specification, gpu=gpu, instance_type=instance_type)
        grace = min(self.termination_grace_period_duration, self.max_runtime_duration or timedelta.max)
        return TaskDefinition.from_request(
            self,
            gpu_specification=gpu_spec.model_dump(),
            termination_grace_period_duration=grace,
            **{name: None for name, value in self if value == [] or name == "image_registries"},
        )


class TaskHealthInfo(ApiModel):
    gpu: str
    """The GPU model that the task asked for."""
    backend: str
    """The cluster group that the task asked for, or an empty string."""
    instance_type: str
    """The instance type that the task asked for."""
    error: str
    """Why the task is waiting or has failed."""


class TaskInstance(ApiModel):
    instance_id: str
    """The id of the instance."""
    task_id: UUID
    """The id of the task."""
    nca_id: str
    """The id of the account that owns the task."""
    instance_type: str
    """The instance type."""
    gpu: str
    """The GPU model."""
    backend: str
    """The cluster group that runs the instance."""
    location: str
    """The name of the cluster that runs the instance."""
    instance_state: InstanceState
    """The state of the instance."""
    icms_request_id: UUID
    """The task's id. In NVCF, this field identifies the request that asked `icms` for the instance."""
    instance_created_at: datetime
    """When the instance was created."""
    instance_updated_at: datetime
    """When the instance last changed."""

    @classmethod
    def all_of(cls, task: Task, fleet: list[WorkloadView]) -> Iterator[Self]:
        gpu_spec = task.definition.gpu_specification
        for instance in (instance for workload in fleet for instance in workload.instances):
            yield cls(
                instance_id=instance.id,
                task_id=task.id,
                nca_id=task.account,
                instance_type=gpu_spec.instance_type,
                gpu=gpu_spec.gpu,
                backend=instance.backend,
                location=instance.location,
                instance_state=instance.shown_state,
                icms_request_id=task.id,
                instance_created_at=instance.created_at,
                instance_updated_at=instance.updated_at,
            )


class TaskView(TaskDefinition):
    id: UUID
    """The id of the task."""
    nca_id: str
    """The id of the account that owns the task."""
    status: TaskStatus
    """The status of the task."""
    created_at: datetime
    """When the task was created."""
    last_updated_at: datetime | None = None
    """When the task's status last changed or it last added a result."""
    last_heartbeat_at: datetime | None = None
    """When the task's worker last reported. Reports after the task has ended do not count."""
    percent_complete: int | None = None
    """The progress that the task last reported, from 0 to 100. A completed task shows 100."""
    health_info: TaskHealthInfo | None = None
    """Why the task is waiting or has failed."""
    results_pending: bool
    """Whether the task may still add results.

    For a task that uploads files, this stays true after the task has ended, until its instance is gone.
    """
    results_error: str | None = None
    """Why some of the task's files are not stored. While `resultsPending` is true, storing is being retried."""
    secrets: list[str] | None = None
    """The names of the task's secrets, when you create a task or get one by its id. Values are never returned."""
    instances: list[TaskInstance] | None = None
    """The task's instances. They are listed only when you get one task by its id."""

    @classmethod
    def of(cls, task: Task, fleet: list[WorkloadView] | None = None, *, with_secrets: bool = False) -> Self:
        gpu_spec, error = task.definition.gpu_specification, task.changes[-1].error if task.changes else task.waiting
        placement: dict[str, Any] = {
            "gpu": gpu_spec.gpu,
            "backend": gpu_spec.backend or "",
            "instance_type": gpu_spec.instance_type,
        }
        return cls(
            **dict(task.definition),
            id=task.id,
            nca_id=task.account,
            status=task.status,
            created_at=task.created_at,
            last_updated_at=task.updated_at,
            last_heartbeat_at=task.heard_at,
            percent_complete=100
            if task.status is TaskStatus.COMPLETED
            else task.latest.percent
            if task.latest
            else None,
            health_info=TaskHealthInfo(**placement, error=error) if error else None,
            results_pending=task.results_pending,
            results_error=task.storage_error,
            secrets=(task.secret_names or None) if with_secrets else None,
            instances=None if fleet is None else list(TaskInstance.all_of(task, fleet)),
        )


class TaskEventView(ApiModel):
    event_id: UUID
    """The id of the event."""
    task_id: UUID
    """The id of the task."""
    nca_id: str
    """The id of the account that owns the task."""
    message: str
    """The change of status, with its error if there was one."""
    created_at: datetime
    """When the status changed."""

    @classmethod
    def all_of(cls, task: Task) -> Iterator[Self]:
        previous = TaskStatus.QUEUED
        for change in task.changes:
            message = f"Changing status from '{previous}' to '{change.status}'"
            message += f" with error '{change.error}'" if change.error else ""
            id, previous = uuid5(task.id, change.status), change.status
            yield cls(event_id=id, task_id=task.id, nca_id=task.account, message=message, created_at=change.at)


class TaskResultView(ApiModel):
    result_id: UUID
    """The id of the result."""
    task_id: UUID
    """The id of the task."""
    nca_id: str
    """The id of the account that owns the task."""
    name: str
    """The name that the task gave this result. If the result has files, `_` and the result's id are appended."""
    metadata: dict[str, JsonValue]
    """The metadata that the task reported, and its `percentComplete`."""
    created_at: datetime
    """When the result was recorded."""
    download_url: str | None = None
    """The URL path of a zip archive of the result's files, if it has any.

    Download it with the same credential that listed the results.
    """
    part: int | None = None
    """This result's position in a sequence, if a task's output files were too large for one result.

    Such files are split over several results. Their names are the same, except that each ends with its own result's id.
    The first result has no number, so the numbers start at 2.
    """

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


class TaskResponse(ApiModel):
    task: TaskView
    """The task."""


class PagedResponse(ApiModel):
    """A page of a list. `limit` and `cursor` are present only if more items follow."""

    limit: int | None = None
    """The page size that was used, if more items follow."""
    cursor: str | None = None
    """The cursor to send for the next page, if more items follow."""


class TaskList(PagedResponse):
    tasks: list[TaskView]
    """The tasks, newest first."""


class TaskEventList(PagedResponse):
    events: list[TaskEventView]
    """The events, oldest first."""


class TaskResultList(PagedResponse):
    results: list[TaskResultView]
    """The results, oldest first."""
    results_pending: bool
    """Whether the task may still add results, because it has not ended or is still uploading its files."""


class TaskIds(ApiModel):
    task_ids: Annotated[list[UUID], Field(min_length=1, max_length=1000)]
    """The ids of the tasks to look up."""


class TaskSummary(ApiModel):
    id: UUID
    """The id of the task."""
    name: str
    """The name of the task."""
    status: TaskStatus
    """The status of the task."""


class TaskSummaryList(ApiModel):
    nca_id: str
    """The id of the account that owns the tasks."""
    tasks: list[TaskSummary]
    """The requested tasks."""
