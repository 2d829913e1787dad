"""Caches the list of instances that are trusted to receive calls.

The list comes from `icms`, the service that manages clusters and instances. While `icms` is down, the last list stays
in use.
"""

import asyncio
import math
import time
from contextlib import suppress
from functools import partial
from uuid import UUID

from fnplane_contracts.fleet import ClusterWorkers, KnownWorkers
from fnplane_core.bus import Bus, Message
from fnplane_core.bus.notices import WORKERS_CHANGED
from fnplane_core.clients.icms import IcmsClient
from fnplane_core.loops import repeat
from fnplane_relay.dispatcher.trusted_bus import TrustedWorkerBus

_REFRESH_SECONDS = 5
"""The seconds between fetches of the list of trusted instances.

If the notification of a change is lost, the list is out of date for about this long at most.
"""
_MAX_DEBOUNCE_SECONDS = 0.05
_UNTRUSTED_REFRESH_SECONDS = 1
_MAX_CONFIRMATIONS = 1000


class TrustedWorkerCache:
    """Keeps an up-to-date list of the instances that are trusted to receive calls.

    Its `bus` attribute wraps the message bus, so that calls are exchanged only with those instances.
    """

    def __init__(self, icms: IcmsClient, bus: Bus) -> None:
        self._icms = icms
        self._instance_ids: set[str] = set()
        self.bus = TrustedWorkerBus(bus, self._instance_ids, self._on_untrusted)
        self._clusters: dict[UUID, ClusterWorkers] = {}
        self._has_fetched = False
        self._fetching = asyncio.Lock()
        self._stale = asyncio.Event()
        self._reply_to: set[str] = set()
        self._untrusted_refresh_at = -math.inf

    def __contains__(self, instance_id: object) -> bool:
        return instance_id in self._instance_ids

    async def check(self) -> None:
        """The readiness check that fails until the list of trusted instances has been fetched once.

        Without that list, this replica cannot send a call to any instance.
        """
        if not self._has_fetched:
            await self._fetch()

    async def run(self, replica: str) -> None:
        """Keep this replica's list of the instances that are trusted to receive calls up to date, until cancelled.

        When `icms`, the service that manages instances, stops trusting one, it asks each replica to confirm that it has
        fetched the new list. `replica` is the name by which this replica identifies itself in that confirmation.
        """
        subscription = self.bus.subscribe(WORKERS_CHANGED, self._on_notice)
        try:
            await repeat("Refreshing the trusted workers", partial(self._refresh_and_wait, replica), every=0)
        finally:
            subscription.cancel()

    async def _refresh_and_wait(self, replica: str) -> None:
        self._stale.clear()
        # Only a fetch that starts after a notification can confirm it. If this fetch fails, icms notifies again.
        reply_to, self._reply_to = self._reply_to, set()
        started_at = time.monotonic()
        await self._fetch()
        for subject in reply_to:
            self.bus.publish(subject, replica.encode())
        # Coalesce a burst of notifications into one fetch. A longer pause than needed would delay a cold call.
        await asyncio.sleep(min(_MAX_DEBOUNCE_SECONDS, 4 * (time.monotonic() - started_at)))
        with suppress(TimeoutError):
            await asyncio.wait_for(self._stale.wait(), _REFRESH_SECONDS)

    async def _fetch(self) -> None:
        async with self._fetching:
            known = KnownWorkers(revisions={id: workers.revision for id, workers in self._clusters.items()})
            listed = await self._icms.trusted_workers(known)
            clusters = {
                id: self._clusters[id] if workers.instance_ids is None else workers for id, workers in listed.items()
            }
            if clusters != self._clusters:
                self._clusters = clusters
                self._instance_ids.clear()
                self._instance_ids.update(*(workers.instance_ids or () for workers in clusters.values()))
            self._has_fetched = True

    def _on_notice(self, message: Message) -> None:
        if message.reply and len(self._reply_to) < _MAX_CONFIRMATIONS:
            self._reply_to.add(message.reply)
        self._stale.set()

    def _on_untrusted(self) -> None:
        """Schedule a refresh of the list of trusted instances, because an instance that is not on it sent a message.

        The sender may be a new instance whose announcement was lost, and a refresh then adds it to the list. But the
        sender may also be an instance that is no longer trusted and keeps sending messages. The refreshes are rate
        limited, so that such an instance cannot cause one for every message.
        """
        if (now := time.monotonic()) - self._untrusted_refresh_at > _UNTRUSTED_REFRESH_SECONDS:
            self._untrusted_refresh_at = now
            self._stale.set()
