"""The secrets to mask in the output of an instance on Kubernetes, whose pods fetch theirs by themselves."""

import asyncio
import base64
import json
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fnplane_agent.kubernetes import manifests
from fnplane_agent.kubernetes.plan import metadata
from fnplane_agent.masking import Masker
from fnplane_agent.secrets import SecretSource, values_of
from fnplane_core.clients.agent_link import Assignment
from fnplane_core.errors import DomainError, NotFound, Unavailable
from fnplane_core.kubernetes.client import Kubernetes
from fnplane_core.kubernetes.names import WORKLOAD_NAMESPACE
from fnplane_core.kubernetes.objects import Namespace, Pod, Secret
from fnplane_core.loops import persist

_REPLACED = "values.json"
_RECHECK_SECONDS = _FETCH_SECONDS = 5


class KnownSecrets:
    """The present values are only in memory. Replaced ones, which a later agent could not fetch, go into a Secret."""

    def __init__(self, assignment: Callable[[], Assignment], source: SecretSource, kubernetes: Kubernetes) -> None:
        self.masker = Masker()
        self._assignment = assignment
        self._source = source
        self._kubernetes = kubernetes
        self._name = f"{assignment().instance_id}-replaced-secrets"
        self._lock = asyncio.Lock()
        self._revision: int | None = None
        self._tried_at = -float(_RECHECK_SECONDS)
        self._is_deleted = False
        self._present: list[Any] = []
        self._stored: list[Any] | None = None

    @property
    def is_complete(self) -> bool:
        """Whether the masker knows all that the instance can have been given."""
        launch = self._assignment().launch
        if not (launch.secrets_path or launch.telemetries):
            return True
        return self._revision == launch.secrets_revision or (self._is_deleted and self._revision is not None)

    async def update(self, owner: Pod | Namespace | None) -> None:
        """Fetch what is new, and store what it has replaced. A failure is left for the next call."""
        with suppress(DomainError):
            if self._revision is not None or time.monotonic() > self._tried_at + _RECHECK_SECONDS:
                await self._fetch()
            replaced = [value for value in self.masker.values if value not in self._present]
            if owner and replaced and replaced != self._stored:
                meta = metadata(self._name, ownerReferences=[owner.as_owner])
                await self._kubernetes.apply(manifests.secret(meta, {_REPLACED: json.dumps(replaced).encode()}))
                self._stored = replaced

    async def wait(self) -> bool:
        """Wait until output can be masked. False if it never can, as the secrets were deleted before they were seen."""
        while self._is_due:
            await persist("Fetching the secrets to mask", self._fetch)
        return self.is_complete

    @property
    def _is_due(self) -> bool:
        """Nothing announces a task's new telemetry credential, so that is looked for again and again."""
        launch = self._assignment().launch
        is_stale = bool(launch.task and launch.telemetries) and time.monotonic() > self._tried_at + _RECHECK_SECONDS
        return not self._is_deleted and (is_stale or not self.is_complete)

    async def _fetch(self) -> None:
        async with self._lock:
            if not self._is_due:
                return
            assignment = self._assignment()
            try:
                async with asyncio.timeout(_FETCH_SECONDS):
                    await self._load()
                    self._present = values_of(await self._source.fetch(assignment))
            except NotFound:
                self._is_deleted = True
            except (DomainError, TimeoutError) as error:
                if not self.is_complete:
                    raise Unavailable(str(error) or "The plane does not answer.") from error
            else:
                self.masker.learn(self._present)
                self._revision = assignment.launch.secrets_revision
            finally:
                self._tried_at = time.monotonic()

    async def _load(self) -> None:
        if self._stored is None:
            found = await self._kubernetes.get(Secret, self._name, WORKLOAD_NAMESPACE)
            self._stored = json.loads(base64.b64decode(found.data[_REPLACED])) if found else []
            self.masker.learn(self._stored)
