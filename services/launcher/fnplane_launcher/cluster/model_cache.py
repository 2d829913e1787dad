"""Starts `fnplane fetch-models` and `fnplane evict-models`, which the agent runs in pods."""

from datetime import datetime
from functools import partial

from fnplane_agent.artifacts.cache import ArtifactCache
from fnplane_agent.artifacts.credentials import artifact_credentials
from fnplane_agent.instances.base import StartFailed
from fnplane_agent.instances.secrets import SecretSource
from fnplane_agent.runtimes.kubernetes.specs.model_volumes import CACHE_DIR
from fnplane_contracts.agents import Assignment
from fnplane_contracts.errors import DomainError
from fnplane_core.loops import retry_while_unavailable
from fnplane_core.settings import Settings, load
from fnplane_launcher.cluster.fetching import FetchSettings, RecordEvent, run_download


class EvictSettings(Settings):
    """The settings of `fnplane evict-models`. The agent runs that command in a pod, and sets them."""

    in_use: frozenset[str]
    """The cache entries that instances are using, which must be kept."""
    unused_since: datetime
    """Entries that have not been used since this time are removed."""


async def fetch() -> None:
    """Download an instance's models into the model cache."""
    await run_download("models", FetchSettings, _download)


async def _download(
    settings: FetchSettings, assignment: Assignment, secrets: SecretSource, record_event: RecordEvent
) -> None:
    fill = partial(
        ArtifactCache(CACHE_DIR).fill,
        assignment.launch,
        partial(artifact_credentials, secrets, assignment),
        settings.egress_guard,
        settings.max_model_bytes,
        record_event,
    )
    try:
        await retry_while_unavailable("Fetching credentials", fill)
    except DomainError as error:
        raise StartFailed(f"The credentials for the function's models cannot be fetched. {error}") from error


async def evict() -> None:
    """Remove unused entries from the model cache."""
    settings = load(EvictSettings)
    await ArtifactCache(CACHE_DIR).evict(settings.in_use, settings.unused_since)
