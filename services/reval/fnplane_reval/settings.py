"""What an operator decides about charts."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt
from pydantic_settings import NoDecode

from fnplane_core.outbound import AllowedHosts
from fnplane_core.settings import Settings

OPTIONAL_RULES = frozenset({8, 11, 12, 13, 14, 15, 20})
_MIB = 2**20


def _listed(given: Any) -> Any:
    return given.replace(",", " ").split() if isinstance(given, str) else given


def _optional(rules: frozenset[int]) -> frozenset[int]:
    if not rules <= OPTIONAL_RULES:
        raise ValueError(f"must be all, or some of {','.join(map(str, sorted(OPTIONAL_RULES)))}")
    return rules


Words = Annotated[frozenset[str], NoDecode, BeforeValidator(_listed)]
Rules = Annotated[
    frozenset[int],
    NoDecode,
    BeforeValidator(lambda given: OPTIONAL_RULES if given == "all" else _listed(given)),
    AfterValidator(_optional),
]


class ChartSettings(Settings):
    allowed_hosts: AllowedHosts = ()
    plain_http_registries: Words = frozenset()
    extra_chart_rules: Rules = frozenset()
    sanitize_chart_metadata: bool = False
    preserved_chart_labels: Words = frozenset()
    preserved_chart_annotations: Words = frozenset()
    max_chart_bytes: PositiveInt = 10 * _MIB
    max_chart_unpacked_bytes: PositiveInt = 100 * _MIB
    max_chart_rendered_bytes: PositiveInt = 8 * _MIB
    max_chart_objects: PositiveInt = 300
    max_chart_render_seconds: int = Field(60, ge=1, le=100)
    max_chart_memory_bytes: int = Field(768 * _MIB, ge=256 * _MIB)
    max_charts_at_once: PositiveInt = 2
