"""The definition of a function version. The same models are used in requests, in the store and in responses."""

from datetime import timedelta
from typing import Annotated

from pydantic import Field

from fnplane_contracts.artifacts import ArtifactEntry
from fnplane_contracts.base import Duration, ExtensibleModel, Integer, Text
from fnplane_contracts.definitions import Description, Program, Tags
from fnplane_contracts.enums import CaseInsensitiveEnum
from fnplane_contracts.llm import Priority
from fnplane_contracts.rate_limits import RateLimit
from fnplane_contracts.web import HostHeader, SessionAffinity

DEFAULT_PORT = 8000


Port = Annotated[Integer, Field(ge=1, le=65535)]
# Allows only the characters of RFC 3986, so a value cannot break out of an HTTP request line.
Uri = Annotated[str, Field(pattern=r"^[A-Za-z0-9._~:/?#\[\]@!$&'()*+,;=%-]+$", max_length=2048)]
Name = Annotated[Text, Field(min_length=1, max_length=256)]
Annotations = Annotated[dict[Name, Annotated[str, Field(max_length=256 * 1024)]], Field(max_length=4)]


class HealthProtocol(CaseInsensitiveEnum):
    """The protocol of a health check."""

    HTTP = "HTTP"
    GRPC = "gRPC"


class FunctionType(CaseInsensitiveEnum):
    """The kind of a function."""

    DEFAULT = "DEFAULT"
    STREAMING = "STREAMING"
    LLM = "LLM"


class BodyFormat(CaseInsensitiveEnum):
    """The declared format of a function's request bodies."""

    CUSTOM = "CUSTOM"
    PREDICT_V2 = "PREDICT_V2"


class Visibility(CaseInsensitiveEnum):
    """Which functions to list: the account's own, those shared with it, or those shared with everyone."""

    PRIVATE = "private"
    AUTHORIZED = "authorized"
    PUBLIC = "public"


class FunctionHealth(ExtensibleModel):
    """The health check that an instance must pass before it gets calls."""

    protocol: HealthProtocol
    """The protocol of the health check."""
    uri: Uri
    """The path to check."""
    port: Port
    """The port to check."""
    timeout: Annotated[Duration, Field(gt=timedelta(0))]
    """How long to wait for the response to a health check, as an ISO 8601 duration."""
    expected_status_code: Annotated[Integer, Field(ge=200, le=599)]
    """The HTTP status that a healthy instance responds with."""


class FunctionResource(ArtifactEntry):
    """A set of files that is downloaded for an instance before it starts, and that is not a model."""

    name: Name
    """The name of this resource, which is a set of files to download before an instance starts."""
    version: Name
    """The version of the files to download."""
    uri: Uri
    """Where to download this set of files from."""


class LlmConfig(ExtensibleModel):
    """How calls to one model of an LLM function are routed and limited."""

    uris: Annotated[list[Uri], Field(min_length=1)]
    """The API paths that the model serves, such as `/v1/chat/completions`."""
    routing_method: Name | None = None
    """How calls to this model are balanced across instances."""
    token_rate_limit: Name | None = None
    """The model's token rate limits, such as `1000-M,20000-H` for 1,000 per minute and 20,000 per hour.

    The units are S (second), M (minute), H (hour), D (day) and W (week). The limits apply to each calling account
    separately, and count both input and output tokens.
    """
    tokenizer: Name | None = None
    """The name of the model's tokenizer. fnplane stores it, but does not use it to handle calls."""


class LlmInvocationConfig(ExtensibleModel):
    """The settings that apply to all of an LLM function's calls."""

    priority: Priority | None = None
    """The order in which different accounts' waiting calls are served. Priority 0 goes first."""


class FunctionModel(ArtifactEntry):
    """A model that is downloaded for an instance, or that an LLM function serves."""

    name: Name
    """The model's name. For an LLM function, use the name under which the inference server serves the model."""
    version: Name | None = None
    """The model's version. It is required unless the function is an LLM function."""
    uri: Uri | None = None
    """Where to download the model from. It is required unless the function is an LLM function."""
    llm_config: LlmConfig | None = None
    """How calls to the model are routed and limited. Only LLM functions have it."""


class FunctionDefinition(Program):
    """What a function version runs, and how it is called.

    A list that is absent or empty is stored as null, so that responses omit it.
    """

    description: Description | None = None
    """A description of the function. By default, its name."""
    function_type: FunctionType = FunctionType.DEFAULT
    """The kind of function. `LLM` functions are called through the OpenAI-compatible routes.

    `STREAMING` is accepted, and behaves like `DEFAULT`.
    """
    inference_url: Uri
    """The path on the function's server that receives calls made through the `pexec` and `exec` routes.

    The value `/grpc` marks a gRPC function.
    """
    inference_port: Port | None = None
    """The port that the function listens on. By default, 8000."""
    api_body_format: BodyFormat = BodyFormat.CUSTOM
    """The format of request bodies. It is stored for NVCF clients, and does not change how calls are handled."""
    helm_chart_service_name: Annotated[str, Field(pattern=r"^[a-z]([a-z0-9-]*[a-z0-9])?$", max_length=63)] | None = None
    """The name of the chart's Service that receives calls. It is required with `helmChart`."""
    health: FunctionHealth | None = None
    """The health check. By default, each check is a `GET /v2/health/ready` that must return 200 within 10 seconds.

    For a gRPC function, the default is a gRPC health check instead.
    """
    models: list[FunctionModel] | None = None
    """The models to download for each instance, or the models that an LLM function serves."""
    resources: list[FunctionResource] | None = None
    """Files other than models to download for each instance."""
    tags: Tags | None = None
    """Free-form labels for the version."""
    rate_limit: RateLimit | None = None
    """Limits on the rate of calls to the version."""
    session_affinity: SessionAffinity | None = None
    """A header or cookie whose session ids keep direct calls on one instance, as `Mcp-Session-Id` always does."""
    host_header: HostHeader | None = None
    """Whether the `Host` header of a direct call has the function's public host, or the instance's address.

    By default it has the public host, except in MCP calls, and for a server whose health check refuses other hosts.
    """
    llm_invocation_config: LlmInvocationConfig | None = None
    """The priorities that decide which account's queued calls are served first.

    Only an LLM function has them, and all of its versions share them.
    """
    annotations: Annotations | None = None
    """Key-value strings in which tools keep their own state.

    Reading them requires the scope `deploy_function`.
    """


def as_path(uri: str) -> str:
    """Return the URI with a leading slash."""
    return uri if uri.startswith("/") else f"/{uri}"
