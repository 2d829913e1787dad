"""Follows the log of a pod's container through the Kubernetes API server."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from datetime import UTC, datetime

from fnplane_agent.logs.lines import assemble_lines
from fnplane_agent.logs.reading import LineSplitter, LogFragment, LogLine, TimestampedRecord, follow_timestamped
from fnplane_agent.runtimes.kubernetes.pods.known_secrets import KnownSecrets
from fnplane_agent.telemetry.sources import LogSource
from fnplane_contracts.errors import DomainError, Invalid, NotFound
from fnplane_kube.client import KubernetesClient
from fnplane_kube.informer import Informer
from fnplane_kube.objects import ContainerState, ContainerStatus, Pod

_CURSOR_ANNOTATION = "fnplane/sent"
_WITHHELD_NOTICE = b"The rest of this log is withheld, as the secrets to mask in it have been deleted.\n"
_SAVE_SECONDS = 10  # Each save is a write to etcd.


def container_statuses(pod: Pod) -> list[ContainerStatus]:
    return [*pod.status.init_container_statuses, *pod.status.container_statuses]


class ContainerLog:
    """The log of one container in a pod. `key` identifies the pod in the informer's cache."""

    def __init__(
        self, kubernetes: KubernetesClient, pods: Informer[Pod], secrets: KnownSecrets, key: str, container: str
    ) -> None:
        self._secrets = secrets
        self._kubernetes = kubernetes
        self._pods = pods
        self._key = key
        self._container = container
        self._annotation = f"{_CURSOR_ANNOTATION}-{container}"[:71].rstrip("-")

    @property
    def started_state(self) -> ContainerState | None:
        """The container's running or terminated state, or None if it has neither."""
        return self._states.get("running") or self._states.get("terminated")

    @property
    def run_id(self) -> tuple[str, int] | None:
        """A value that identifies the container's latest run, and changes when the container restarts.

        It is a pair of the pod's identifier and the container's restart count. It is None if the container has never
        run.
        """
        status = self._status
        return (self._key, status.restart_count) if status and (self.started_state or status.last_state) else None

    @property
    def has_ended(self) -> bool:
        return self._pod is None or "terminated" in self._states

    def follow(self, cursor: str, last: int | None = None) -> AsyncGenerator[LogLine, None]:
        """Yield the log's lines after the position `cursor`, with secrets masked.

        Call this only after the container's pod has appeared in the agent's cache of pods, which a Kubernetes watch
        fills.
        """
        return assemble_lines(self._fragments(cursor, last), self._secrets.masker, cursor)

    def for_export(self) -> LogSource:
        """Return the log in the form that the telemetry exporter reads.

        The position up to which the log has been exported is saved in an annotation of the pod.
        """
        return LogSource(self.follow, self._load_cursor, self._save_cursor, _SAVE_SECONDS)

    @property
    def _pod(self) -> Pod | None:
        return self._pods.items.get(self._key)

    @property
    def _status(self) -> ContainerStatus | None:
        statuses = container_statuses(self._pod) if self._pod else []
        return next((status for status in statuses if status.name == self._container), None)

    @property
    def _states(self) -> dict[str, ContainerState]:
        return self._status.state if self._status else {}

    async def _fragments(self, cursor: str, last: int | None) -> AsyncGenerator[LogFragment, None]:
        """Yield the raw, unmasked pieces of the container's log.

        Each piece is held back until the agent has fetched the instance's current secrets, so that the caller can mask
        them. If the secrets were deleted before the agent could fetch them, yield a notice in place of the rest of the
        log.
        """
        async with aclosing(follow_timestamped(self._read, lambda: self.has_ended, cursor, last)) as fragments:
            async for fragment in fragments:
                if not await self._secrets.wait_until_known():
                    yield fragment._replace(data=_WITHHELD_NOTICE, is_after_gap=True, is_preview=False)
                    return
                yield fragment

    async def _read(self, since: int, last: int | None) -> AsyncGenerator[TimestampedRecord, None]:
        if self._pod is None or self.run_id is None:
            return
        meta = self._pod.metadata
        lines, path = LineSplitter(), f"/api/v1/namespaces/{meta.namespace}/pods/{meta.name}/log"
        query = {"follow": "true", "timestamps": "true", "sinceTime": datetime.fromtimestamp(since, UTC).isoformat()}
        query |= {"tailLines": str(last)} if last else {}
        timestamp = b""  # Each piece of a long line gets the timestamp of the first piece.
        with suppress(Invalid, NotFound):
            async with aclosing(self._kubernetes.stream(path, container=self._container, **query)) as chunks:
                async for chunk in chunks:
                    for text, _ in lines.feed(chunk):
                        timestamp = timestamp if lines.continues else text.partition(b" ")[0] + b" "
                        yield TimestampedRecord(timestamp * lines.continues + text)
                    if redraws := lines.rest[: lines.rest.rfind(b"\r") + 1]:  # The text after it may be half drawn.
                        yield TimestampedRecord(timestamp * lines.continues + redraws, is_preview=True)
            if lines.rest:
                yield TimestampedRecord(timestamp * lines.continues + lines.rest)

    def _load_cursor(self) -> str:
        return self._pod.metadata.annotations.get(self._annotation, "") if self._pod else ""

    async def _save_cursor(self, cursor: str) -> None:
        if pod := self._pod:
            with suppress(DomainError):
                await self._kubernetes.patch(pod, {"metadata": {"annotations": {self._annotation: cursor}}})
