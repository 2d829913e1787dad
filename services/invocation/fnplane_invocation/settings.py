"""Which doors a replica opens, and how they behave."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator
from pydantic_settings import NoDecode

from fnplane_core.llm import RoutingMethod
from fnplane_core.settings import Settings


class DoorName(StrEnum):
    HTTP = "http"
    LLM = "llm"
    VANITY = "vanity"
    GRPC = "grpc"


_AT_COMMAS = BeforeValidator(lambda given: given.replace(",", " ").lower().split() if isinstance(given, str) else given)


class DoorSettings(Settings):
    doors: Annotated[frozenset[DoorName], NoDecode, Field(min_length=1), _AT_COMMAS] = frozenset(DoorName)
    max_buffered_bytes: PositiveInt = 64 * 1024 * 1024
    vanity_file: Path | None = None
    llm_routing_methods: Annotated[frozenset[RoutingMethod], NoDecode, _AT_COMMAS] = frozenset(RoutingMethod)
    llm_default_routing_method: RoutingMethod = RoutingMethod.POWER_OF_TWO
    llm_session_instances: NonNegativeInt = 0
    llm_enforce_uris: bool = False

    @model_validator(mode="after")
    def _allows_its_default(self) -> Self:
        if self.llm_default_routing_method not in self.llm_routing_methods:
            raise ValueError("FNPLANE_LLM_ROUTING_METHODS must include FNPLANE_LLM_DEFAULT_ROUTING_METHOD.")
        return self
