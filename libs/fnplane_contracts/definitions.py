"""The fields and validation rules that function and task definitions have in common."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, ClassVar, TypedDict

from pydantic import AfterValidator, BeforeValidator, Field

from fnplane_contracts.artifacts import Artifact, ArtifactEntry, artifacts_of
from fnplane_contracts.base import ApiModel, ExtensibleModel, Text
from fnplane_contracts.bundles import BundleReference
from fnplane_contracts.charts import Chart, ChartUrl
from fnplane_contracts.secrets import MAX_SECRET_BYTES, SecretData, as_variable, encoded_size
from fnplane_contracts.telemetries import Telemetries
from fnplane_contracts.workloads import PROCESS_SCHEME, PROCESS_VARIABLES, pull_secrets_path, registry_of, split_command

_NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]*$"
_MAX_ENVIRONMENT_BYTES = 120 * 1024
_VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"
_BUNDLE_VARIABLES = ("HOST", "VIRTUAL_ENV")


def require_unique(field: str, names: Iterable[str]) -> None:
    """Raise `ValueError` if the list `names` has a duplicate. `field` is the list's name in the error message."""
    seen = set()
    for name in names:
        if name in seen:
            raise ValueError(f"{field} names {name} twice")
        seen.add(name)


def without_blanks(data: Any) -> Any:
    """Drop the fields whose value is an empty string. Clients written in Go send that for an unset field."""
    return {name: value for name, value in data.items() if value != ""} if isinstance(data, dict) else data


def _deduplicate(tags: list[str]) -> list[str]:
    return list(dict.fromkeys(tags))


def _check_shell_syntax(args: str) -> str:
    try:
        split_command(args)
    except ValueError as error:
        raise ValueError(f"must split as a shell would ({str(error).lower()})") from error
    return args


def _explain_name_rule(name: Any) -> Any:
    if isinstance(name, str) and not re.fullmatch(_NAME_PATTERN, name):
        raise ValueError(
            "must start with a letter or a digit, and have only ASCII letters, digits, hyphens, underscores and dots, "
            "as in llama-3.1-8b"
        )
    return name


WorkloadName = Annotated[str, Field(pattern=_NAME_PATTERN, max_length=128), BeforeValidator(_explain_name_rule)]
Description = Annotated[str, Field(max_length=256)]
Image = Annotated[Text, Field(min_length=1, max_length=4096)]
Args = Annotated[Text, Field(max_length=32 * 1024), AfterValidator(_check_shell_syntax)]
Tag = Annotated[str, Field(pattern=r"^[A-Za-z0-9_:=-]+$", max_length=128)]
SecretName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$", max_length=48)]
SecretVariable = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_.-]*$", max_length=48)]
Tags = Annotated[list[Tag], AfterValidator(_deduplicate), Field(max_length=64)]


class EnvironmentVariable(ExtensibleModel):
    """An environment variable of a function or task."""

    key: Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_.-]*$", max_length=256)]
    """The variable's name."""
    value: Text
    """The variable's value."""


class ProgramLaunchFields(TypedDict):
    """The type of the dictionary that `Program.launch_fields` returns.

    It describes the program that a function or task runs. Its entries become fields of a launch, which is an agent's
    instructions for starting an instance.
    """

    account: str
    name: str
    image: str
    bundle: BundleReference | None
    chart: Chart | None
    args: str
    environment: dict[str, str]
    secret_environment: list[str]
    pull_secrets_path: str | None
    artifacts: list[Artifact]
    telemetries: Telemetries | None


class Program(ExtensibleModel):
    """What a function or a task runs.

    This is either an image with its arguments and environment, or a Helm chart. It also lists the models and resources
    to download.
    """

    reserved_prefixes: ClassVar[tuple[str, ...]] = ("NVCF_",)
    """The name prefixes that are reserved for the platform's environment variables. Users cannot set such variables."""

    name: WorkloadName
    """The name of the function or task."""
    container_image: Image | None = None
    """The container image to run.

    To run a plain process instead, give `process://` followed by the absolute path of its working directory. With a
    `bundle`, give the base image, or `process://` alone.
    """
    bundle: BundleReference | None = None
    """The uploaded folder that is the program's working directory, and the Python environment to install for it."""
    container_args: Args | None = None
    """The container's arguments or, for a `process://` image or a `bundle`, the whole command line.

    The string is split into words by shell rules, but is not run by a shell.
    """
    container_environment: list[EnvironmentVariable] | None = None
    """Environment variables to set.

    Their names must not start with `NVCF_`. For a task, they must not start with `NVCT_` either. With a `process://`
    image, the variables that the agent sets, such as `PORT` and `CUDA_VISIBLE_DEVICES`, are refused too.
    """
    secret_environment: Annotated[list[SecretVariable], Field(max_length=256)] | None = None
    """The names of the secrets that are set as environment variables, as well as written to the secrets file.

    Each must have a value, and follow the rules for names in `containerEnvironment`. A value that is not a string is
    set as JSON. When one changes, a function's instances are replaced one at a time. A Helm chart cannot have any.
    """
    helm_chart: ChartUrl | None = None
    """The URL of a Helm chart to install, in place of a container image."""
    models: Sequence[ArtifactEntry] | None = None
    """The models to download before an instance starts."""
    resources: Sequence[ArtifactEntry] | None = None
    """The files, other than models, to download before an instance starts."""
    telemetries: Telemetries | None = None
    """The telemetry endpoints that the program's logs, metrics and traces are sent to."""

    @property
    def is_process(self) -> bool:
        return (self.container_image or "").startswith(PROCESS_SCHEME)

    @property
    def artifacts(self) -> list[Artifact]:
        """The models and other files that are downloaded for an instance."""
        return artifacts_of(self.models, self.resources)

    @property
    def needed_secrets(self) -> set[str]:
        """The names of the secrets without which no instance can start: variables, and logins to package indexes."""
        logins = self.bundle.environment.logins if self.bundle and self.bundle.environment else []
        return set(self.secret_environment or ()).union(*(login.secret_names for login in logins))

    def check_secret_values(self, secrets: SecretData) -> None:
        """Raise `ValueError` if a secret that is to be an environment variable is missing, or cannot be one."""
        for name in self.secret_environment or ():
            if name not in secrets:
                raise ValueError(f"secretEnvironment names {name}, which is not among the secrets")
            if "\0" in as_variable(secrets[name]):
                raise ValueError(f"secrets: {name} has a NUL character, which an environment variable cannot hold")

    def check_command(self) -> None:
        """Check the image, arguments and environment variables, and raise `ValueError` if they break a rule.

        A `process://` image needs an absolute directory, and a command in the arguments. The environment variables must
        fit a size limit, and their names must be unique and not reserved for the platform.
        """
        if self.bundle:
            self._check_bundle()
        elif self.is_process and not (self.container_image or "").startswith(f"{PROCESS_SCHEME}/"):
            raise ValueError(f"containerImage must be {PROCESS_SCHEME} and an absolute directory")
        if self.is_process and not any(split_command(self.container_args or "")[:1]):
            raise ValueError(f"containerArgs must give the command for a {PROCESS_SCHEME} image")
        variables = self.container_environment or []
        if sum(len(f"{variable.key}={variable.value}".encode()) for variable in variables) > _MAX_ENVIRONMENT_BYTES:
            raise ValueError(f"containerEnvironment can hold {_MAX_ENVIRONMENT_BYTES} bytes in all")
        keys = [variable.key for variable in variables]
        self._check_variable_names("containerEnvironment", keys)
        self._check_variable_names("secretEnvironment", self.secret_environment or [])
        reserved = {_VISIBLE_DEVICES, *(_BUNDLE_VARIABLES if self.bundle else ())}
        if taken := reserved.intersection(self.secret_environment or ()):
            raise ValueError(f"secretEnvironment cannot set {min(taken)}, which is reserved for the platform")
        if both := set(keys).intersection(self.secret_environment or ()):
            raise ValueError(f"secretEnvironment and containerEnvironment both set {min(both)}")
        if self.helm_chart and self.secret_environment:
            raise ValueError("secretEnvironment cannot be given with helmChart, whose pods read the secrets file")

    def _check_variable_names(self, field: str, keys: list[str]) -> None:
        require_unique(field, keys)
        for key in keys:
            is_set_by_agent = (self.is_process and key in PROCESS_VARIABLES) or (self.bundle and key == "PORT")
            if key.startswith(self.reserved_prefixes) or is_set_by_agent:
                raise ValueError(f"{field} cannot set {key}, which is reserved for the platform")

    def _check_bundle(self) -> None:
        if not self.container_image or (self.is_process and self.container_image != PROCESS_SCHEME):
            raise ValueError(f"containerImage must be a base image, or {PROCESS_SCHEME} alone, to run a bundle")
        if not any(split_command(self.container_args or "")[:1]):
            raise ValueError("containerArgs must give the command to run in the bundle")

    def launch_fields(self, account: str, chart: Chart | None) -> ProgramLaunchFields:
        """Return the fields that tell an agent what to run for this function or task, such as its image.

        They become part of a launch, which is an agent's instructions for starting an instance. `chart` is the Helm
        chart to run, with its values, or None if there is no chart.
        """
        image = self.container_image or ""
        return ProgramLaunchFields(
            account=account,
            name=self.name,
            image=image,
            bundle=self.bundle,
            chart=chart,
            args=self.container_args or "",
            environment={variable.key: variable.value for variable in self.container_environment or ()},
            secret_environment=self.secret_environment or [],
            pull_secrets_path=None if self.is_process or chart else pull_secrets_path(account, registry_of(image)),
            artifacts=self.artifacts,
            telemetries=self.telemetries,
        )


def suits_any_environment(name: str, value: str) -> bool:
    """Return whether a valid secret can be an environment variable of any function or task, on every runtime."""
    is_reserved = name in (*PROCESS_VARIABLES, _VISIBLE_DEVICES, *_BUNDLE_VARIABLES)
    return name[:1].isalpha() and not (is_reserved or name.startswith(("NVCF_", "NVCT_")) or "\0" in value)


def _require_content(value: Any) -> Any:
    if not (value.strip() if isinstance(value, str) else json.dumps(value, allow_nan=False)):
        raise ValueError("must not be blank")
    return value


class NamedSecret(ApiModel):
    """A secret that is given to a function or task."""

    name: SecretName
    """The secret's name."""
    value: Annotated[Any, AfterValidator(_require_content)] = Field(repr=False)
    """The secret's value: a non-blank string, or any other JSON value."""


def as_secret_data(secrets: list[NamedSecret]) -> SecretData:
    return {secret.name: secret.value for secret in secrets}


def _check_secrets(secrets: list[NamedSecret]) -> list[NamedSecret]:
    require_unique("secrets", (secret.name for secret in secrets))
    try:
        size = encoded_size(as_secret_data(secrets))
    except UnicodeEncodeError:  # Its message would quote part of the secret.
        raise ValueError("must be text in UTF-8") from None
    if size > MAX_SECRET_BYTES:
        raise ValueError(f"can hold {MAX_SECRET_BYTES} bytes of JSON together")
    return secrets


NamedSecrets = Annotated[list[NamedSecret], AfterValidator(_check_secrets)]


class SecretsUpdate(ApiModel):
    """A request to update the secrets of a function, a version or a task."""

    secrets: Annotated[NamedSecrets, Field(min_length=1)]
    """The secrets to set. Together they can hold at most 32 KiB of JSON."""
