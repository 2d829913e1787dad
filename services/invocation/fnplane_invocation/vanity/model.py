"""What the vanity file can say."""

import re
from collections.abc import Iterator
from datetime import datetime
from functools import cached_property
from typing import Annotated, Any, Literal, Self
from uuid import UUID

from pydantic import AfterValidator, AwareDatetime, BeforeValidator, ConfigDict, Field, model_validator

from fnplane_core.addresses import BY_FIRST_LABEL, owner_of
from fnplane_core.hosts import host_name
from fnplane_core.wire import Wire
from fnplane_invocation.directory import Target
from fnplane_invocation.requests import MAX_POLL_SECONDS
from fnplane_relay.frames import Headers
from fnplane_relay.headers import HOP_BY_HOP

_RESERVED_HEADERS = HOP_BY_HOP | {
    *(b"host", b"function-id", b"function-version-id", b"authorization"),
    *(b"content-length", b"expect", b"x-priority"),
}
_PATH = r"^/[A-Za-z0-9._~:/@!$&'()*+,;=%-]*$"


def _reaches_us(host: str) -> str:
    name = host_name(host)
    if BY_FIRST_LABEL.get(label := name.partition(".")[0], "invocation") != "invocation":
        raise ValueError(f"names that begin with {label}. are the platform's own")
    return name


def _is_free(path: str) -> str:
    if owner_of(path):
        raise ValueError("is one of the platform's own paths")
    return path


def _may_be_set(name: str) -> str:
    plain = name.lower().replace("_", "-")
    if plain.encode() in _RESERVED_HEADERS or plain.startswith("nvcf-"):
        raise ValueError("is a header that only the platform sets")
    return name


def _is_rfc_3339(time: Any) -> Any:
    if not re.match(r"\d{4}-\d\d-\d\d[Tt ]", str(time)):
        raise ValueError("must be a time like 2030-01-31T00:00:00Z")
    return time


Host = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]+(:[0-9]+)?$"), AfterValidator(_reaches_us)]
HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9!#$%&'*+.^_`|~-]+$"), AfterValidator(_may_be_set)]
HeaderValue = Annotated[str, Field(pattern=r"^[ -~]*$", max_length=8192)]


class Section(Wire):
    model_config = ConfigDict(extra="forbid", validate_by_name=False)

    @model_validator(mode="before")
    @classmethod
    def _in_any_case(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = {(field.alias or name).lower(): field.alias for name, field in cls.model_fields.items()}
        return {known.get(name.lower(), name): value for name, value in given.items() if value != ""}


class Entry(Section):
    function_id: UUID = Field(alias="functionID")
    function_version_id: UUID | None = Field(None, alias="functionVersionID")
    use_pexec: bool = False
    outgoing_path_override: Annotated[str, Field(pattern=_PATH)] | None = None
    custom_headers: dict[HeaderName, HeaderValue] = Field(default_factory=dict)
    eol: Annotated[AwareDatetime, BeforeValidator(_is_rfc_3339)] | None = None
    offline_message: str | None = None

    @model_validator(mode="after")
    def _has_one_path(self) -> Self:
        if self.use_pexec and self.outgoing_path_override:
            raise ValueError("usePexec posts to the function's inferenceUrl, so it cannot have outgoingPathOverride")
        return self

    @cached_property
    def target(self) -> Target:
        return Target(self.function_id, self.function_version_id)

    @cached_property
    def headers(self) -> Headers:
        return [(name.lower().encode(), value.strip().encode()) for name, value in self.custom_headers.items()]

    @cached_property
    def end_of_life(self) -> str:
        return self.eol.isoformat().replace("+00:00", "Z") if self.eol else ""

    def has_ended(self, now: datetime) -> bool:
        return self.eol is not None and now >= self.eol


class PathEntry(Entry):
    path: Annotated[str, Field(pattern=_PATH), AfterValidator(_is_free)]


class ModelEntry(Entry):
    model_name: str
    session_timeout: Annotated[int, Field(ge=0, le=MAX_POLL_SECONDS)] = 0
    too_many_requests_message: str | None = None


class JsonEntry(ModelEntry):
    shadow_model_names: list[str] = Field(default_factory=list)
    shadow_percentage: Annotated[int, Field(ge=1, le=100)] = 100
    shadow_sampling_method: Literal["random", "perBearerKey"] = "random"


class PathHost(Section):
    host: Host
    paths: dict[str, PathEntry] = Field(default_factory=dict)


class OpenAiHost(Section):
    host: Host
    chat_completions: dict[str, JsonEntry] = Field(default_factory=dict)
    completions: dict[str, JsonEntry] = Field(default_factory=dict)
    embeddings: dict[str, JsonEntry] = Field(default_factory=dict)
    responses: dict[str, JsonEntry] = Field(default_factory=dict)
    image_generations: dict[str, JsonEntry] = Field(default_factory=dict)
    image_edits: dict[str, ModelEntry] = Field(default_factory=dict)
    image_variations: dict[str, ModelEntry] = Field(default_factory=dict)

    def sections(self) -> Iterator[tuple[str, str, dict[str, ModelEntry]]]:
        """Each with its name in the file, and its path."""
        for name, field in type(self).model_fields.items():
            if name != "host":
                path = "/v1/" + name.replace("image_", "images_").replace("_", "/")
                yield field.alias or name, path, getattr(self, name)


class Hosts(Section):
    vanity: dict[str, PathHost] = Field(default_factory=dict)
    openai: OpenAiHost | None = None


class Config(Section):
    model_config = ConfigDict(extra="ignore")  # Other keys can hold YAML's anchors.

    hosts: Hosts = Field(alias="v2config")
