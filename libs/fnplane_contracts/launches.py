"""A launch, which is everything that an agent needs to start an instance of a function or of a task.

A launch's JSON is stored by `icms` and by agents, and is exchanged with other releases, so it may only gain fields.
"""

from abc import abstractmethod
from datetime import timedelta
from typing import Annotated, Any, ClassVar
from uuid import UUID

from pydantic import ConfigDict, Discriminator, Field, GetJsonSchemaHandler, GetPydanticSchema, Tag
from pydantic_core import CoreSchema

from fnplane_contracts.artifacts import Artifact
from fnplane_contracts.base import Duration, ExtensibleModel
from fnplane_contracts.charts import Chart, host_of
from fnplane_contracts.enums import RuntimeKind
from fnplane_contracts.telemetries import Telemetries
from fnplane_contracts.workloads import PROCESS_SCHEME, Mount, Timeout, chart_secrets_path, pull_secrets_path


class Timeouts(ExtensibleModel):
    """How long an instance may take to start and to stop."""

    # A launch's OpenAPI schema is merged from those of its two kinds, so their fields carry their own descriptions.
    model_config = ConfigDict(use_attribute_docstrings=True)

    startup_timeout: Timeout = timedelta(hours=1)
    """The time that an instance has to pass its first health check, as an ISO 8601 duration."""
    drain_timeout: Timeout = timedelta(minutes=2)
    """The time that a stopping instance has to finish its calls and exit, as an ISO 8601 duration."""


class InstanceSettings(Timeouts):
    """The adjustable settings of a deployment that agents apply to its instances.

    A field declared here is part of a GPU specification, of its patch, and of the function's launch.
    """


class HealthCheck(ExtensibleModel):
    """How an instance's health is checked."""

    uri: str
    """The URL path to request."""
    port: int
    """The port to send the check to."""
    timeout: Duration
    """How long to wait for a response, as an ISO 8601 duration."""
    expected_status: int
    """The HTTP status of a healthy response."""
    grpc: bool = False
    """Whether to call the standard gRPC health service instead of the path."""


class BaseLaunch(Timeouts):
    """What the launches of functions and tasks have in common. A launch never holds a secret's value."""

    kind: ClassVar[str]
    """The word for what is launched, as users read it: "function" or "task"."""
    runs_once: ClassVar[bool]
    """Whether an instance must never be started twice. Its start is then recorded first, and it outlives its agent."""

    account: str
    """The account that owns the function or task."""
    account_generation: int = 0
    """How many deleted accounts had the same id before this one."""
    id: UUID = Field(alias="versionId")
    """The id of the function version or the task."""
    name: str = Field(alias="functionName")
    """The name of the function or task."""
    image: str
    """The container image, or a `process://` directory. Empty for a Helm chart."""
    chart: Chart | None = None
    """The Helm chart to run instead of an image."""
    args: str = ""
    """The program's arguments, which are split as a shell would split them."""
    environment: dict[str, str] = Field(default_factory=dict)
    """The environment variables, by name."""
    secrets_path: str | None = None
    """The `ess` path of the secrets, if there are any."""
    secrets_revision: int = 0
    """A counter that increases when the secrets change."""
    pull_secrets_path: str | None = None
    """The `ess` path of any credentials for the image's registry, stored as base64 `user:password` by id."""
    artifacts: list[Artifact] = Field(default_factory=list)
    """The models and resources to download."""
    volumes: list[Mount] = Field(default_factory=list)
    """The cluster's named volumes to mount."""
    telemetries: Telemetries | None = None
    """The telemetry endpoints to export to."""

    @property
    @abstractmethod
    def ids(self) -> dict[str, str]:
        """The ids that label the instance's telemetry and Kubernetes objects, by name."""

    @property
    @abstractmethod
    def identity_variables(self) -> dict[str, str]:
        """The environment variables that tell the program which function or task it is."""

    @property
    def ports(self) -> set[int]:
        """The ports on which the program listens."""
        return set()

    @property
    def uploads(self) -> bool:
        """Whether the instance writes result files that are uploaded."""
        return False

    @property
    def tenant(self) -> str:
        """The name under which a cluster keeps the account's data. It differs for each account that has had this id."""
        return f"{self.account}/{self.account_generation}" if self.account_generation else self.account

    @property
    def telemetry_paths(self) -> list[str]:
        return self.telemetries.paths(self.account) if self.telemetries else []

    @property
    def chart_secrets_path(self) -> str | None:
        """The `ess` path of any credentials for fetching the chart, in the same format as those for an image."""
        return chart_secrets_path(self.account, host_of(self.chart.url)) if self.chart else None

    @property
    def chart_pull_paths(self) -> dict[str, str]:
        """The `ess` path of the pull credentials for each registry of the chart's images, by registry."""
        return {it: pull_secrets_path(self.account, it) for it in self.chart.registries} if self.chart else {}

    @property
    def runtimes(self) -> set[RuntimeKind]:
        """The runtimes that can run this launch."""
        if self.chart:
            return {RuntimeKind.KUBERNETES}
        is_process = self.image.startswith(PROCESS_SCHEME)
        return {RuntimeKind.PROCESS} if is_process else {RuntimeKind.DOCKER, RuntimeKind.KUBERNETES}

    def as_function(self) -> "FunctionLaunch":
        """Return this launch as a function's, for code that only ever gets functions. Raise `TypeError` for a task."""
        if not isinstance(self, FunctionLaunch):
            raise TypeError(f"{self.name} is a {self.kind}, not a function.")
        return self

    def _add_placeholders(self, placeholders: dict[str, object]) -> None:
        """Add the JSON fields that belong to the other kind of launch, because both kinds have one JSON format."""
        if (extra := self.model_extra) is not None:
            extra.update(placeholders | extra)


class FunctionLaunch(BaseLaunch, InstanceSettings):
    """The launch of a function version, whose instances take calls until they are stopped."""

    kind = "function"
    runs_once = False

    function_id: UUID
    """The id of the function. In a task's JSON, it repeats the task's id."""
    port: int
    """The port on which the function receives calls. In a task's JSON, it is 0."""
    health: HealthCheck
    """How the instance's health is checked."""
    max_concurrency: int = 1
    """The maximum number of calls that the instance handles at once."""

    def model_post_init(self, context: Any) -> None:
        self._add_placeholders({"task": None})

    @property
    def ids(self) -> dict[str, str]:
        return {"function_id": str(self.function_id), "function_version_id": str(self.id)}

    @property
    def identity_variables(self) -> dict[str, str]:
        return {
            "NVCF_FUNCTION_ID": str(self.function_id),
            "NVCF_FUNCTION_VERSION_ID": str(self.id),
            "NVCF_FUNCTION_NAME": self.name,
            "NVCF_NCA_ID": self.account,
        }

    @property
    def ports(self) -> set[int]:
        return {self.port, self.health.port}


class TaskOptions(ExtensibleModel):
    """The settings that only a task has."""

    uploads: bool = False
    """Whether the task's result files are uploaded and kept."""


class TaskLaunch(BaseLaunch):
    """The launch of a task, whose one instance runs until its program exits."""

    kind = "task"
    runs_once = True

    drain_timeout: Duration
    """The time that a stopping instance has to exit, in ISO 8601. For a task, it runs from SIGTERM to SIGKILL."""
    options: TaskOptions = Field(alias="task")
    """The task's own settings. A launch is a task's if it has this field."""

    def model_post_init(self, context: Any) -> None:
        self._add_placeholders({"functionId": str(self.id), "port": 0, "health": None, "maxConcurrency": 1})

    @property
    def ids(self) -> dict[str, str]:
        return {"task_id": str(self.id)}

    @property
    def identity_variables(self) -> dict[str, str]:
        return {"NVCT_TASK_ID": str(self.id), "NVCT_TASK_NAME": self.name, "NVCT_NCA_ID": self.account}

    @property
    def uploads(self) -> bool:
        return self.options.uploads


def _kind_of(launch: object) -> str:
    """Return which kind of launch a model or its JSON is."""
    if isinstance(launch, BaseLaunch):
        return launch.kind
    return TaskLaunch.kind if isinstance(launch, dict) and launch.get("task") is not None else FunctionLaunch.kind


def _merged_schema(schema: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
    """Describe both kinds of launch in OpenAPI as one object, because they have one JSON format."""
    function, task = (handler.resolve_ref_schema(kind) for kind in handler(schema)["oneOf"])
    return function | {
        "title": "Launch",
        "description": "Everything that an agent needs to start an instance. It never holds a secret's value.",
        "properties": function["properties"] | task["properties"],
        "required": ["account", "functionId", "versionId", "functionName", "image", "drainTimeout"],
    }


Launch = Annotated[
    Annotated[FunctionLaunch, Tag(FunctionLaunch.kind)] | Annotated[TaskLaunch, Tag(TaskLaunch.kind)],
    Discriminator(_kind_of),
    GetPydanticSchema(get_pydantic_json_schema=_merged_schema),
]
"""A launch of either kind. Parsing its JSON decides which."""
