"""The schema of the vanity file, a YAML file that maps custom host names and paths to functions."""

import re
from collections.abc import Iterator
from datetime import datetime
from functools import cached_property
from typing import Annotated, Any, Literal, Self
from uuid import UUID

from pydantic import AfterValidator, AwareDatetime, BeforeValidator, ConfigDict, Field, model_validator

from fnplane_contracts.base import ApiModel
from fnplane_contracts.hosts import host_name
from fnplane_contracts.services import SERVICE_BY_SUBDOMAIN, service_for_path
from fnplane_core.server.proxies import is_proxy_header
from fnplane_invocation.pipeline.requests import MAX_POLL_SECONDS
from fnplane_invocation.pipeline.route_table import CallTarget
from fnplane_relay.protocol.frames import Headers
from fnplane_relay.protocol.headers import HOP_BY_HOP

_RESERVED_HEADERS = HOP_BY_HOP | {
    *(b"host", b"function-id", b"function-version-id", b"authorization"),
    *(b"content-length", b"expect", b"x-priority"),
}
_PATH = r"^/[A-Za-z0-9._~:/@!$&'()*+,;=%-]*$"


def _validate_host(host: str) -> str:
    name = host_name(host)
    if SERVICE_BY_SUBDOMAIN.get(label := name.partition(".")[0], "invocation") != "invocation":
        raise ValueError(f"names that begin with {label}. are the platform's own")
    return name


def _validate_path(path: str) -> str:
    if service_for_path(path):
        raise ValueError("is one of the platform's own paths")
    return path


def _validate_header_name(name: str) -> str:
    normalized = name.lower().replace("_", "-")
    if (
        normalized.encode() in _RESERVED_HEADERS
        or is_proxy_header(normalized.encode())
        or normalized.startswith("nvcf-")
    ):
        raise ValueError("is a header that only the platform sets")
    return name


def _validate_timestamp(time: Any) -> Any:
    if not re.match(r"\d{4}-\d\d-\d\d[Tt ]", str(time)):
        raise ValueError("must be a time like 2030-01-31T00:00:00Z")
    return time


HostName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]+(:[0-9]+)?$"), AfterValidator(_validate_host)]
HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9!#$%&'*+.^_`|~-]+$"), AfterValidator(_validate_header_name)]
HeaderValue = Annotated[str, Field(pattern=r"^[ -~]*$", max_length=8192)]


class VanitySection(ApiModel):
    """The base class of the sections of the YAML file that configures vanity hosts.

    Keys are case-insensitive. Unknown keys are errors, except at the top level of the file. A key whose value is an
    empty string is treated as absent.
    """

    model_config = ConfigDict(extra="forbid", validate_by_name=False)

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        aliases = {(field.alias or name).lower(): field.alias for name, field in cls.model_fields.items()}
        return {aliases.get(name.lower(), name): value for name, value in data.items() if value != ""}


class VanityEntry(VanitySection):
    """An entry in the YAML file that configures vanity hosts. It says which function to call, and how."""

    function_id: UUID = Field(alias="functionID")
    """The id of the function to call."""
    function_version_id: UUID | None = Field(None, alias="functionVersionID")
    """The id of the version to call. By default, any version that accepts calls is used."""
    use_pexec: bool = False
    """Whether to use the `pexec` API, which posts to `inferenceUrl` and supports polling and large results."""
    outgoing_path_override: Annotated[str, Field(pattern=_PATH)] | None = None
    """The path to send to the function instead of the caller's path."""
    custom_headers: dict[HeaderName, HeaderValue] = Field(default_factory=dict)
    """Request headers to set, replacing the caller's.

    Routing, credential, protocol, `X-Forwarded-*` and `NVCF-*` headers are forbidden.
    """
    eol: Annotated[AwareDatetime, BeforeValidator(_validate_timestamp)] | None = None
    """The end-of-life time. Until then, responses have a `Deprecation` header. After it, requests get 410."""
    offline_message: str | None = None
    """If set, requests get 503 with this text and a `Retry-After` of 3 hours."""

    @model_validator(mode="after")
    def _check_path_override(self) -> Self:
        if self.use_pexec and self.outgoing_path_override:
            raise ValueError("usePexec posts to the function's inferenceUrl, so it cannot have outgoingPathOverride")
        return self

    @cached_property
    def target(self) -> CallTarget:
        return CallTarget(self.function_id, self.function_version_id)

    @cached_property
    def headers(self) -> Headers:
        return [(name.lower().encode(), value.strip().encode()) for name, value in self.custom_headers.items()]

    @cached_property
    def end_of_life(self) -> str:
        return self.eol.isoformat().replace("+00:00", "Z") if self.eol else ""

    def is_past_eol(self, now: datetime) -> bool:
        return self.eol is not None and now >= self.eol


class PathEntry(VanityEntry):
    """An entry in the configuration file of vanity hosts that maps one URL path to a function."""

    path: Annotated[str, Field(pattern=_PATH), AfterValidator(_validate_path)]
    """The URL path on the vanity host. A POST request to this path calls the function."""


class ModelEntry(VanityEntry):
    """An entry in a vanity host's configuration that maps an OpenAI request's `model` name to a function."""

    model_name: str
    """The model name that callers send."""
    session_timeout: Annotated[int, Field(ge=0, le=MAX_POLL_SECONDS)] = 0
    """The response timeout in seconds for requests without `NVCF-POLL-SECONDS` headers. 0 means 300."""
    too_many_requests_message: str | None = None
    """Text to append to the message of uncompressed 429 responses."""


class JsonEntry(ModelEntry):
    """A model's entry in the vanity hosts' configuration file, for an OpenAI endpoint that takes JSON.

    The entry can name other models, called shadow models, that get copies of this model's requests.
    """

    shadow_model_names: list[str] = Field(default_factory=list)
    """Other models, on the same OpenAI endpoint, that get copies of this model's accepted requests."""
    shadow_percentage: Annotated[int, Field(ge=1, le=100)] = 100
    """The percentage of requests to copy to the shadow models."""
    shadow_sampling_method: Literal["random", "perBearerKey"] = "random"
    """How to choose the requests that are also sent to other (shadow) models.

    It is `random`, or `perBearerKey` (all or none of each API key's requests).
    """


class PathHost(VanitySection):
    """A host that serves functions at fixed paths."""

    host: HostName
    paths: dict[str, PathEntry] = Field(default_factory=dict)


class OpenAiHost(VanitySection):
    """The configuration of a vanity host that serves the OpenAI API.

    For each OpenAI endpoint, such as chat completions, it maps model names to functions.
    """

    host: HostName
    chat_completions: dict[str, JsonEntry] = Field(default_factory=dict)
    completions: dict[str, JsonEntry] = Field(default_factory=dict)
    embeddings: dict[str, JsonEntry] = Field(default_factory=dict)
    responses: dict[str, JsonEntry] = Field(default_factory=dict)
    image_generations: dict[str, JsonEntry] = Field(default_factory=dict)
    image_edits: dict[str, ModelEntry] = Field(default_factory=dict)
    image_variations: dict[str, ModelEntry] = Field(default_factory=dict)

    def sections(self) -> Iterator[tuple[str, str, dict[str, ModelEntry]]]:
        """Yield a tuple for each OpenAI endpoint: its key in the configuration file, its URL path and its models."""
        for name, field in type(self).model_fields.items():
            if name != "host":
                path = "/v1/" + name.replace("image_", "images_").replace("_", "/")
                yield field.alias or name, path, getattr(self, name)


class VanityHosts(VanitySection):
    vanity: dict[str, PathHost] = Field(default_factory=dict)
    openai: OpenAiHost | None = None


class VanityConfig(VanitySection):
    model_config = ConfigDict(extra="ignore")  # Other top-level keys may hold YAML anchors.

    hosts: VanityHosts = Field(alias="v2config")
