"""A launch, which is everything that an agent needs to start an instance of a function or of a task.

`icms` and agents store a launch as JSON, and other fnplane releases may read that JSON. New fields may therefore be
added, but existing fields must not be changed or removed.
"""

from abc import abstractmethod
from datetime import timedelta
from typing import Annotated, Any, ClassVar
from uuid import UUID

from pydantic import Discriminator, Field, GetJsonSchemaHandler, GetPydanticSchema, Tag
from pydantic_core import CoreSchema

from fnplane_contracts.artifacts import Artifact
from fnplane_contracts.base import Duration, ExtensibleModel
from fnplane_contracts.bundles import BundleReference
from fnplane_contracts.charts import Chart, host_of
from fnplane_contracts.enums import RuntimeKind
from fnplane_contracts.images import is_mutable
from fnplane_contracts.telemetries import Telemetries
from fnplane_contracts.workloads import PROCESS_SCHEME, Mount, Timeout, chart_secrets_path, pull_secrets_path


class Timeouts(ExtensibleModel):
    """How long an instance may take to start and to stop."""

    startup_timeout: Timeout = timedelta(hours=1)
    """The time that an instance has to pass its first health check, as an ISO 8601 duration."""
    drain_timeout: Timeout = timedelta(minutes=2)
    """The time that a stopping instance has to finish its calls and exit, as an ISO 8601 duration."""


class InstanceSettings(Timeouts):
    """The deployment settings that agents apply to instances, and that can be changed after deploying.

    Three models inherit from this class: a deployment's GPU specification, the `PATCH` request that changes one, and
    `FunctionLaunch`, which agents receive. A new setting therefore has to be declared only here.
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
    """Whether to check health with the standard gRPC health service, instead of an HTTP request."""


class BaseLaunch(Timeouts):
    """The base class of launches.

    A launch is everything that an agent needs to start a function's or task's instance.

    A launch holds the paths of secrets, but never their values.
    """

    kind: ClassVar[str]
    """The word for what is launched, as users read it: "function" or "task"."""
    runs_once: ClassVar[bool]
    """Whether an instance must never be started twice. This is true for a task, and false for a function.

    The agent saves a record of such an instance before starting it, so that a restarted agent does not start it again.
    When the agent itself stops, it leaves the instance running.
    """

    account: str
    """The account that owns the function or task."""
    account_generation: int = 0
    """The number of earlier accounts, now deleted, that had the same id as the owning account."""
    id: UUID = Field(alias="versionId")
    """The id of the function version or the task."""
    name: str = Field(alias="functionName")
    """The name of the function or task."""
    image: str
    """The container image or, for a plain process, `process://` and its working directory. Empty for a Helm chart."""
    bundle: BundleReference | None = None
    """The uploaded folder to run in. `image` is then the base image, or `process://` alone."""
    chart: Chart | None = None
    """The Helm chart to run instead of an image."""
    args: str = ""
    """The program's arguments, which are split as a shell would split them."""
    environment: dict[str, str] = Field(default_factory=dict)
    """The environment variables, by name."""
    secrets_path: str | None = None
    """The path of the instance's secrets in `ess`, the secret store. Absent if there are no secrets."""
    secrets_revision: int = 0
    """A counter that increases when the secrets change."""
    secret_environment: list[str] = Field(default_factory=list)
    """The names of the secrets that are also set as environment variables."""
    restart_revision: int = 0
    """A counter that increases when a function's instances must be replaced to pick up a change of their secrets."""
    pull_secrets_path: str | None = None
    """The path in `ess` (the secret store) of the account's credentials for the image's registry.

    If a secret exists at that path, it maps each credential's id to the base64 encoding of `user:password`.
    """
    artifacts: list[Artifact] = Field(default_factory=list)
    """The models and resources to download."""
    volumes: list[Mount] = Field(default_factory=list)
    """The cluster's named volumes to mount."""
    telemetries: Telemetries | None = None
    """The telemetry endpoints to export to."""

    @property
    @abstractmethod
    def ids(self) -> dict[str, str]:
        """The ids with which the instance's telemetry and Kubernetes objects are labelled.

        The keys are `function_id` and `function_version_id` for a function, and `task_id` for a task.
        """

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
    def needs_image_pin(self) -> bool:
        """Whether the agent must ask `icms` which image to run, because a tag can name another image later."""
        return not self.runs_once and is_mutable(self.image)

    @property
    def tenant(self) -> str:
        """The name under which a cluster caches data for the instance's account, such as downloaded models.

        The account's id alone would not do, because an id can be reused after a deletion. This name differs for each
        account that has had the id, so that a new account does not get a deleted account's data.
        """
        return f"{self.account}/{self.account_generation}" if self.account_generation else self.account

    @property
    def telemetry_paths(self) -> list[str]:
        return self.telemetries.paths(self.account) if self.telemetries else []

    @property
    def chart_secrets_path(self) -> str | None:
        """The path in `ess` (the secret store) of the account's credentials for downloading the Helm chart.

        If a secret exists at that path, it maps each credential's id to the base64 encoding of `user:password`.
        """
        return chart_secrets_path(self.account, host_of(self.chart.url)) if self.chart else None

    @property
    def chart_pull_paths(self) -> dict[str, str]:
        """Maps each registry of the chart's images to the path of its pull credentials in `ess`, the secret store."""
        return {it: pull_secrets_path(self.account, it) for it in self.chart.registries} if self.chart else {}

    @property
    def runtimes(self) -> set[RuntimeKind]:
        """The runtimes (process, Docker or Kubernetes) that can run this function's or task's image or Helm chart."""
        if self.chart:
            return {RuntimeKind.KUBERNETES}
        is_process = self.image.startswith(PROCESS_SCHEME)
        return {RuntimeKind.PROCESS} if is_process else {RuntimeKind.DOCKER, RuntimeKind.KUBERNETES}

    def as_function(self) -> "FunctionLaunch":
        """Return this description of what an instance runs, typed as a `FunctionLaunch`.

        Raise `TypeError` if it describes a task instead of a function.
        """
        if not isinstance(self, FunctionLaunch):
            raise TypeError(f"{self.name} is a {self.kind}, not a function.")
        return self

    def _add_placeholders(self, placeholders: dict[str, object]) -> None:
        """Add dummy values for the JSON fields that do not apply to this kind of launch.

        A launch describes how to start an instance of either a function or a task, and both kinds share one JSON
        format. For example, a task listens on no port, so its JSON gets `port: 0`.
        """
        if (extra := self.model_extra) is not None:
            extra.update(placeholders | extra)


class FunctionLaunch(BaseLaunch, InstanceSettings):
    """Everything that an agent needs to start an instance of a function version.

    Such an instance takes calls until it is stopped.
    """

    kind = "function"
    runs_once = False

    function_id: UUID
    """The id of the function. Tasks share this JSON format, and put the task's id in this field."""
    port: int
    """The port on which the function receives calls. Tasks share this JSON format, and put 0 in this field."""
    health: HealthCheck
    """How the instance's health is checked."""
    max_concurrency: int = 1
    """The maximum number of calls that the instance handles at once."""
    isolates_packages: bool = False
    """Whether the bundle's packages are installed apart from those of the account's other functions."""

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
    """Everything that an agent needs to start a task's one instance, which runs until its program exits."""

    kind = "task"
    runs_once = True

    drain_timeout: Duration
    """The time that a stopping task has to exit between SIGTERM and SIGKILL, as an ISO 8601 duration."""
    options: TaskOptions = Field(alias="task")
    """The settings that only a task has.

    They are stored in the JSON field `task`. A parser uses that field to distinguish the instructions for starting a
    task from those for starting a function.
    """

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
    """Return "function" or "task" for a launch, which may be given as a model or as parsed JSON."""
    if isinstance(launch, BaseLaunch):
        return launch.kind
    return TaskLaunch.kind if isinstance(launch, dict) and launch.get("task") is not None else FunctionLaunch.kind


def _merged_schema(schema: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
    """Return one OpenAPI schema that covers both kinds of launch, because they share one JSON format.

    A launch is an agent's instructions for starting an instance, either of a function or of a task.
    """
    function, task = (handler.resolve_ref_schema(kind) for kind in handler(schema)["oneOf"])
    return function | {
        "title": "Launch",
        "x-merged-from": [function["title"], task["title"]],  # The models whose docstrings describe the fields.
        "description": "Everything that an agent needs to start an instance. It never holds a secret's value.",
        "properties": function["properties"] | task["properties"],
        "required": ["account", "functionId", "versionId", "functionName", "image", "drainTimeout"],
    }


Launch = Annotated[
    Annotated[FunctionLaunch, Tag(FunctionLaunch.kind)] | Annotated[TaskLaunch, Tag(TaskLaunch.kind)],
    Discriminator(_kind_of),
    GetPydanticSchema(get_pydantic_json_schema=_merged_schema),
]
"""An agent's instructions for starting an instance, either of a function or of a task.

JSON is parsed as `TaskLaunch` if its `task` field is not null, and otherwise as `FunctionLaunch`.
"""
