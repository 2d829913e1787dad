"""The settings that control how registries are reached, and how charts are limited and validated."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt
from pydantic_settings import NoDecode

from fnplane_core.net.egress import AllowedHosts
from fnplane_core.settings import Settings

OPTIONAL_RULES = frozenset({8, 11, 12, 13, 14, 15, 20})
_MIB = 2**20


def _split_list(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _check_optional_rules(rules: frozenset[int]) -> frozenset[int]:
    if not rules <= OPTIONAL_RULES:
        raise ValueError(f"must be all, or some of {','.join(map(str, sorted(OPTIONAL_RULES)))}")
    return rules


StringSet = Annotated[frozenset[str], NoDecode, BeforeValidator(_split_list)]
RuleNumbers = Annotated[
    frozenset[int],
    NoDecode,
    BeforeValidator(lambda value: OPTIONAL_RULES if value == "all" else _split_list(value)),
    AfterValidator(_check_optional_rules),
]


class RegistrySettings(Settings):
    """The hosts that the control plane may ask for charts and images, and how it reaches them."""

    allowed_hosts: AllowedHosts = ()
    """The private hosts, `host:port` pairs and networks, separated by commas, that charts and images may come from."""
    plain_http_registries: StringSet = frozenset()
    """The OCI registries, as `host:port`, that are reached without TLS."""


class ImageSettings(RegistrySettings):
    """How the tags of images are resolved."""

    resolve_image_tags: bool = True
    """Whether the control plane asks registries for the digests of images' tags.

    Turn it off if clusters get other images under the same names, from a mirror or preloaded on their nodes. On each
    cluster, a deployment is then pinned to the image that its first instance there gets.
    """


class ChartSettings(RegistrySettings):
    """The rules that charts must pass, and the limits on rendering them."""

    extra_chart_rules: RuleNumbers = frozenset()
    """Optional chart validation rules to enforce: `all`, or numbers from `8,11,12,13,14,15,20`."""
    sanitize_chart_metadata: bool = False
    """Whether the `Default` validation policy drops charts' labels, annotations and owner references.

    Controllers and Services then select pods by generated labels.
    """
    preserved_chart_labels: StringSet = frozenset()
    """The labels that `FNPLANE_SANITIZE_CHART_METADATA` does not remove from charts."""
    preserved_chart_annotations: StringSet = frozenset()
    """The annotations that `FNPLANE_SANITIZE_CHART_METADATA` does not remove from charts."""
    max_chart_bytes: PositiveInt = 10 * _MIB
    """The maximum size of a chart's archive, in bytes."""
    max_chart_unpacked_bytes: PositiveInt = 100 * _MIB
    """The maximum unpacked size of a chart with its subcharts, in bytes. A chart can also have at most 20,000 files."""
    max_chart_rendered_bytes: PositiveInt = 8 * _MIB
    """The maximum size of a chart's rendered output, in bytes."""
    max_chart_objects: PositiveInt = 300
    """The maximum number of objects that a chart may render."""
    max_chart_render_seconds: int = Field(60, ge=1, le=100)
    """The seconds after which a rendering `helm` process is killed.

    Fetching a chart may take 45 s, and a whole request 120 s.
    """
    max_chart_memory_bytes: int = Field(768 * _MIB, ge=256 * _MIB)
    """The memory limit of one `helm` process on Linux, in bytes."""
    max_charts_at_once: PositiveInt = 2
    """How many charts one replica renders at once.

    Other requests wait. While 32 requests are unfinished, new ones get 429.
    """
