"""The allowlist of instances whose workers may receive calls, which every `invocation` replica follows.

A bus login lasts as long as its connection, and NATS cannot be told to close a connection without its system account. A
login alone therefore gets a worker no calls: its instance must also be on this list.
"""

import asyncio
import logging
import secrets
import time
from uuid import UUID

from fnplane_core.bus import Bus, Message
from fnplane_core.clients.icms import WORKERS_CHANGED, ClusterWorkers, KnownWorkers
from fnplane_icms.clusters.store import ClusterStore
from fnplane_relay.load import LoadBoard

log = logging.getLogger(__name__)

_CONFIRM_SECONDS = 5
_ASK_AGAIN_SECONDS = 0.5


class Workers:
    def __init__(self, store: ClusterStore, bus: Bus, board: LoadBoard) -> None:
        self._store = store
        self._bus = bus
        self._board = board

    async def trusted(self, known: KnownWorkers) -> dict[UUID, ClusterWorkers]:
        """Return each cluster's allowed instance ids. They are omitted for a cluster whose revision the caller has."""
        clusters = await self._store.all()
        ledgers = await self._store.ledgers(clusters)
        lists = {}
        for cluster in clusters:
            ledger = ledgers[cluster.id]
            refusing = sorted(filter(cluster.is_refused_by, cluster.consents))
            revision = " ".join([ledger.revision, str(cluster.key_generation), *refusing])
            is_known = known.revisions.get(cluster.id) == revision
            ids = None if is_known else [id for id, claim in ledger.claims.items() if cluster.trusts(claim)]
            lists[cluster.id] = ClusterWorkers(revision=revision, instance_ids=ids)
        return lists

    async def enforce(self) -> None:
        """Wait until every `invocation` replica has fetched the allowlist again. Call it after revoking workers.

        The wait ends after 5 seconds. A replica that has not confirmed by then fetches the list on its own timer.
        """
        unconfirmed, confirmed = set(self._board.dispatchers), asyncio.Event()

        def note(reply: Message) -> None:
            unconfirmed.discard(reply.data.decode())
            if not unconfirmed:
                confirmed.set()

        inbox, give_up = f"inbox.{secrets.token_hex(12)}", time.monotonic() + _CONFIRM_SECONDS
        subscription = self._bus.subscribe(inbox, note)
        try:
            self._bus.publish(WORKERS_CHANGED, b"", inbox)
            while unconfirmed and time.monotonic() < give_up:
                try:
                    await asyncio.wait_for(confirmed.wait(), _ASK_AGAIN_SECONDS)
                except TimeoutError:
                    self._bus.publish(WORKERS_CHANGED, b"", inbox)
        finally:
            subscription.cancel()
        if unconfirmed:
            log.warning("%d invocation replicas have not confirmed that workers are revoked", len(unconfirmed))
