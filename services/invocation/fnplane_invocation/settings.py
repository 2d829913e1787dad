"""The settings that choose which APIs (frontends) a replica of this service serves, and configure them."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator
from pydantic_settings import NoDecode

from fnplane_contracts.llm import RoutingMethod
from fnplane_core.settings import Settings


class FrontendName(StrEnum):
    """The names of the frontends (the APIs for calling functions), as the `FNPLANE_DOORS` setting lists them."""

    HTTP = "http"
    LLM = "llm"
    VANITY = "vanity"
    GRPC = "grpc"


_COMMA_SEPARATED = BeforeValidator(
    lambda value: value.replace(",", " ").lower().split() if isinstance(value, str) else value
)


class FrontendSettings(Settings):
    doors: Annotated[frozenset[FrontendName], NoDecode, Field(min_length=1), _COMMA_SEPARATED] = frozenset(FrontendName)
    """The frontends that this replica serves, separated by commas: any of `http`, `llm`, `vanity` and `grpc`."""
    max_buffered_bytes: PositiveInt = 64 * 1024 * 1024
    """The maximum bytes of an `exec` or LLM request (413 if larger), or a non-streamed LLM response (502 if larger)."""
    function_domain: str | None = Field(None, pattern=r"^[A-Za-z0-9.-]+$")
    """The domain whose subdomains all lead to fnplane. Each function's own host is `<function id>.<this domain>`.

    The default is `invocation.localhost` for a call to loopback, and the called host if it starts with `invocation.`.
    """
    vanity_file: Path | None = None
    """The YAML file that maps vanity hosts to functions. It is reloaded on change."""
    llm_routing_methods: Annotated[frozenset[RoutingMethod], NoDecode, _COMMA_SEPARATED] = frozenset(RoutingMethod)
    """The `routingMethod` values that models may use, separated by commas. Calls to a model using any other get 400."""
    llm_default_routing_method: RoutingMethod = RoutingMethod.POWER_OF_TWO
    """The routing method for a model whose `routingMethod` is unset or unknown. It must be an allowed method."""
    llm_session_instances: NonNegativeInt = 0
    """How many instances `wait-and-widen` routing tries first for a multi-turn session. 0 disables this."""
    llm_enforce_uris: bool = False
    """Whether to reject calls to endpoints not in a model's `llmConfig.uris`. `/v1/responses` is always checked."""

    @model_validator(mode="after")
    def _check_default_routing_method(self) -> Self:
        if self.llm_default_routing_method not in self.llm_routing_methods:
            raise ValueError("FNPLANE_LLM_ROUTING_METHODS must include FNPLANE_LLM_DEFAULT_ROUTING_METHOD.")
        return self
