"""Renders a registry's metrics in turns, as thousands of functions have tens of thousands of series."""

from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.metrics_core import Metric

from fnplane_core.pacing import paced
from fnplane_core.service.budget import Parts

_BATCH_SAMPLES = 200


@dataclass(frozen=True)
class _Collected:
    family: Metric

    def collect(self) -> Iterable[Metric]:
        return [self.family]


async def render(registry: CollectorRegistry) -> bytes:
    """Return the metrics in Prometheus's text format."""
    parts = Parts()
    # The families are collected in one step, because calls change what the collectors iterate over.
    for family in list(registry.collect()):
        # A sample such as `_created` is rendered as a family of its own, after all the others.
        created = [sample for sample in family.samples if sample.name == f"{family.name}_created"]
        others = [sample for sample in family.samples if not sample.name.endswith("_created")] if created else None
        samples, described = family.samples if others is None else others + created, set[bytes]()
        async for start in paced(range(0, len(samples) or 1, _BATCH_SAMPLES)):
            batch = copy(family)
            batch.samples = samples[start : start + _BATCH_SAMPLES]
            for line in generate_latest(_Collected(batch)).splitlines(keepends=True):
                if line not in described:
                    parts.append(line)
                if line.startswith(b"#"):
                    described.add(line)
    return await parts.join()
