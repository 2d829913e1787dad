"""Follows the log of a pod's container through the Kubernetes API server."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from datetime import UTC, datetime

from fnplane_agent.kubernetes.masking import KnownSecrets
from fnplane_agent.lines import lines_of
from fnplane_agent.logs import Fragment, LogLine, Splitter, Stamped, follow_stamped
from fnplane_agent.telemetry.sources import Log
from fnplane_core.errors import DomainError, Invalid, NotFound
from fnplane_core.kubernetes.client import Kubernetes
from fnplane_core.kubernetes.mirror import Mirror
from fnplane_core.kubernetes.objects import ContainerState, ContainerStatus, Pod

_BOOKMARK = "fnplane/sent"
_WITHHELD = b"The rest of this log is withheld, as the secrets to mask in it have been deleted.\n"
_SAVE_SECONDS = 10  # Each save is a write to etcd.


def containers_of(pod: Pod) -> list[ContainerStatus]:
    return [*pod.status.init_container_statuses, *pod.status.container_statuses]


class PodLog:
    """The log of one container of the pod that has `key` in the informer."""

    def __init__(
        self, kubernetes: Kubernetes, pods: Mirror[Pod], secrets: KnownSecrets, key: str, container: str
    ) -> None:
        self._secrets = secrets
        self._kubernetes = kubernetes
        self._pods = pods
        self._key = key
        self._container = container
        self._mark = f"{_BOOKMARK}-{container}"[:71].rstrip("-")

    @property
    def started(self) -> ContainerState | None:
        """The container's running or terminated state, or None if it has neither."""
        return self._states.get("running") or self._states.get("terminated")

    @property
    def run(self) -> tuple[str, int] | None:
        """The pod's key and the container's restart count, which identify its latest run. None before any run."""
        status = self._status
        return (self._key, status.restart_count) if status and (self.started or status.last_state) else None

    @property
    def has_ended(self) -> bool:
        return self._pod is None or "terminated" in self._states

    def follow(self, place: str, last: int | None = None) -> AsyncGenerator[LogLine, None]:
        """Yield the masked lines of the log after `cursor`. The informer must already have the pod."""
        return lines_of(self._fragments(place, last), self._secrets.masker, place)

    def for_export(self) -> Log:
        """Return the log as a telemetry source, whose cursor is saved in an annotation of the pod."""
        return Log(self.follow, self._bookmark, self._save, _SAVE_SECONDS)

    @property
    def _pod(self) -> Pod | None:
        return self._pods.items.get(self._key)

    @property
    def _status(self) -> ContainerStatus | None:
        statuses = containers_of(self._pod) if self._pod else []
        return next((each for each in statuses if each.name == self._container), None)

    @property
    def _states(self) -> dict[str, ContainerState]:
        return self._status.state if self._status else {}

    async def _fragments(self, place: str, last: int | None) -> AsyncGenerator[Fragment, None]:
        """Yield the log's raw fragments, holding each back until the secrets that it may contain are known.

        If those secrets can no longer be fetched, yield a notice in place of the rest of the log.
        """
        async with aclosing(follow_stamped(self._read, lambda: self.has_ended, place, last)) as fragments:
            async for fragment in fragments:
                if not await self._secrets.wait():
                    yield fragment._replace(data=_WITHHELD, is_after_gap=True, is_preview=False)
                    return
                yield fragment

    async def _read(self, since: int, last: int | None) -> AsyncGenerator[Stamped, None]:
        if self._pod is None or self.run is None:
            return
        meta = self._pod.metadata
        lines, path = Splitter(), f"/api/v1/namespaces/{meta.namespace}/pods/{meta.name}/log"
        query = {"follow": "true", "timestamps": "true", "sinceTime": datetime.fromtimestamp(since, UTC).isoformat()}
        query |= {"tailLines": str(last)} if last else {}
        stamp = b""  # Each piece of a long line gets the timestamp of the first piece.
        with suppress(Invalid, NotFound):
            async with aclosing(self._kubernetes.stream(path, container=self._container, **query)) as chunks:
                async for chunk in chunks:
                    for text, _ in lines.feed(chunk):
                        stamp = stamp if lines.continues else text.partition(b" ")[0] + b" "
                        yield Stamped(stamp * lines.continues + text)
                    if states := lines.rest[: lines.rest.rfind(b"\r") + 1]:  # The text after it may be half drawn.
                        yield Stamped(stamp * lines.continues + states, is_preview=True)
            if lines.rest:
                yield Stamped(stamp * lines.continues + lines.rest)

    def _bookmark(self) -> str:
        return self._pod.metadata.annotations.get(self._mark, "") if self._pod else ""

    async def _save(self, place: str) -> None:
        if pod := self._pod:
            with suppress(DomainError):
                await self._kubernetes.patch(pod, {"metadata": {"annotations": {self._mark: place}}})
