"""An informer, which is a local cache of Kubernetes objects that a watch keeps current."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic

from fnplane_contracts.errors import DomainError, NotFound, Unavailable
from fnplane_core.loops import repeat
from fnplane_kube.client import KubernetesClient, O

_RELIST_SECONDS = 600  # Relisting also ends a watch whose connection has died silently.


class Informer(Generic[O]):
    """Caches the selected objects of one kind in `items`, and keeps them current with a watch.

    While the API server is unreachable, the last known objects stay. If `optional` is set, a kind that the cluster does
    not serve counts as having no objects.
    """

    def __init__(
        self,
        kubernetes: KubernetesClient,
        kind: type[O],
        *,
        optional: bool = False,
        key: Callable[[O], str] = lambda item: item.metadata.name,
        **selection: Any,
    ) -> None:
        self.items: dict[str, O] = {}
        self._key = key
        self.error: str | None = f"The cluster's {kind.__name__}s have not been listed yet."
        """Why the objects could not be listed, or None if the last listing succeeded."""
        self.has_synced = False
        self._kubernetes = kubernetes
        self._kind = kind
        self._optional = optional
        self._selection = selection

    async def run(self, on_change: Callable[[O], None]) -> None:
        """List and watch until cancelled, and call `on_change` with each object that is added, changed or deleted."""

        async def follow() -> None:
            with suppress(TimeoutError):
                async with asyncio.timeout(_RELIST_SECONDS):
                    await self._list_and_watch(on_change)

        await repeat(f"Watching {self._kind.__name__}s", follow, every=0)

    async def _list_and_watch(self, on_change: Callable[[O], None]) -> None:
        try:
            listed, version = await self._kubernetes.find(self._kind, **self._selection)
        except DomainError as error:
            if self._optional and isinstance(error, NotFound):
                self.error, self.has_synced = None, True
                await asyncio.Event().wait()
            self.error = str(error)
            raise Unavailable(self.error) from error
        previous, self.items = self.items, {self._key(item): item for item in listed}
        self.error, self.has_synced = None, True
        for name, item in (previous | self.items).items():
            if previous.get(name) != self.items.get(name):
                on_change(item)
        async for item, deleted in self._kubernetes.watch(self._kind, version, **self._selection):
            if deleted:
                self.items.pop(self._key(item), None)
            else:
                self.items[self._key(item)] = item
            on_change(item)
