"""The settings that all versions of an LLM function share.

A call to an LLM function may be sent to an instance of any of its versions. All versions must therefore agree on the
settings that decide how calls are routed.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from fnplane_contracts.api.functions import FunctionDefinition, FunctionType, LlmConfig, LlmInvocationConfig
from fnplane_contracts.errors import Invalid
from fnplane_contracts.llm import normalize_endpoint
from fnplane_contracts.rate_limits import RateWindows, parse_token_rate
from fnplane_contracts.routing import ServedModel


def llm_configs_of(definition: FunctionDefinition) -> dict[str, LlmConfig]:
    """Return the `llmConfig` of each of the definition's models, by model name."""
    return {model.name: model.llm_config for model in definition.models or () if model.llm_config}


@dataclass(frozen=True)
class SharedLlmSettings:
    """LLM settings to apply to every version of a function."""

    models: dict[str, dict[str, str | None]]
    """The `llmConfig` fields to set, by model name. A value of None unsets the field."""
    invocation: LlmInvocationConfig | None

    @classmethod
    def from_definition(cls, definition: FunctionDefinition) -> Self:
        models = {
            name: config.model_dump(by_alias=False, exclude_none=True, include={"routing_method", "token_rate_limit"})
            for name, config in llm_configs_of(definition).items()
        }
        return cls(models, definition.llm_invocation_config)

    def __bool__(self) -> bool:
        return any(self.models.values()) or self.invocation is not None

    def applied_to(self, definition: FunctionDefinition) -> FunctionDefinition:
        """Return the definition with these settings applied. A non-LLM function's definition is returned unchanged."""
        if definition.function_type is not FunctionType.LLM:
            return definition
        models = [
            model.changed(llm_config=model.llm_config and model.llm_config.changed(**self.models.get(model.name, {})))
            for model in definition.models or ()
        ]
        invocation = self.invocation or definition.llm_invocation_config
        return definition.changed(
            models=models, llm_invocation_config=invocation if invocation and invocation.priority else None
        )


def require_compatible(new: FunctionDefinition, earlier: FunctionDefinition) -> None:
    """Raise `Invalid` if a new version's LLM settings conflict with those of an earlier version.

    Either both versions must be LLM functions, or neither. A model that both versions list must have the same URIs and
    the same tokenizer in both.
    """
    if (new.function_type is FunctionType.LLM) != (earlier.function_type is FunctionType.LLM):
        raise Invalid("functionType: a function's versions are either all LLM or none.")
    before = llm_configs_of(earlier)
    for name, config in llm_configs_of(new).items():
        if name in before and _endpoints(config) != _endpoints(before[name]):
            raise Invalid(f"models: the llmConfig.uris of {name} must match those of earlier versions.")
        if name in before and config.tokenizer != before[name].tokenizer:
            raise Invalid(f"models: the llmConfig.tokenizer of {name} must match that of earlier versions.")


def served_model(config: LlmConfig) -> ServedModel:
    """Convert a model's `llmConfig` to the `ServedModel` that the `invocation` service uses to route calls."""
    limit: RateWindows = ()
    with suppress(ValueError):  # There is no limit, or an older release stored one without validating it.
        limit = parse_token_rate(config.token_rate_limit or "")
    return ServedModel(endpoints=_endpoints(config), routing_method=config.routing_method, token_limit=limit)


def _endpoints(config: LlmConfig) -> frozenset[str]:
    return frozenset(map(normalize_endpoint, config.uris))
