"""Tracks the secret values to mask in the output of an instance on Kubernetes.

The values fetched here serve only for masking. The instance's pods get their secrets separately.
"""

import asyncio
import base64
import json
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fnplane_agent.instances.secrets import SecretSource, values_to_mask
from fnplane_agent.logs.masking import SecretMasker
from fnplane_agent.runtimes.kubernetes.specs import manifests
from fnplane_agent.runtimes.kubernetes.specs.plan import object_metadata
from fnplane_contracts.agents import Assignment
from fnplane_contracts.errors import DomainError, NotFound, Unavailable
from fnplane_contracts.launches import TaskLaunch
from fnplane_core.loops import retry_while_unavailable
from fnplane_kube.client import KubernetesClient
from fnplane_kube.names import WORKLOAD_NAMESPACE
from fnplane_kube.objects import Namespace, Pod, Secret

_REPLACED_VALUES_FILE = "values.json"
_RECHECK_SECONDS = _FETCH_TIMEOUT_SECONDS = 5


class KnownSecrets:
    """The current and past secret values of one instance, which the agent must mask in the instance's output.

    Current values are kept only in memory, because a restarted agent can fetch them again. Values that have been
    replaced can no longer be fetched, so they are saved in a Kubernetes Secret.
    """

    def __init__(
        self, assignment: Callable[[], Assignment], source: SecretSource, kubernetes: KubernetesClient
    ) -> None:
        self.masker = SecretMasker()
        self._assignment = assignment
        self._source = source
        self._kubernetes = kubernetes
        self._name = f"{assignment().instance_id}-replaced-secrets"
        self._lock = asyncio.Lock()
        self._revision: int | None = None
        self._tried_at = -float(_RECHECK_SECONDS)
        self._is_deleted = False
        self._current: list[Any] = []
        self._stored: list[Any] | None = None

    @property
    def is_complete(self) -> bool:
        """Whether the agent has fetched the instance's current secrets, and so can mask them in its output.

        This is also true if the instance has no secrets, or if they were deleted after the agent had fetched them at
        least once.
        """
        launch = self._assignment().launch
        if not (launch.secrets_path or launch.telemetries):
            return True
        return self._revision == launch.secrets_revision or (self._is_deleted and self._revision is not None)

    async def update(self, owner: Pod | Namespace | None) -> None:
        """Fetch the instance's secrets if they have changed, and save the old values in a Kubernetes Secret.

        The old values are saved so that a restarted agent can still mask them. Errors are suppressed, and the next call
        tries again.
        """
        with suppress(DomainError):
            if self._revision is not None or time.monotonic() > self._tried_at + _RECHECK_SECONDS:
                await self._fetch()
            replaced = [value for value in self.masker.values if value not in self._current]
            if owner and replaced and replaced != self._stored:
                meta = object_metadata(self._name, ownerReferences=[owner.owner_reference])
                await self._kubernetes.apply(
                    manifests.secret(meta, {_REPLACED_VALUES_FILE: json.dumps(replaced).encode()})
                )
                self._stored = replaced

    async def wait_until_known(self) -> bool:
        """Wait until the agent has fetched the instance's secrets, so that it can mask them, and return True.

        Return False if the secrets were deleted before the agent could fetch them.
        """
        while self._needs_fetch:
            await retry_while_unavailable("Fetching the secrets to mask", self._fetch)
        return self.is_complete

    @property
    def _needs_fetch(self) -> bool:
        """Whether the agent should fetch the instance's secrets now, so that it can mask them in the log.

        This is true if the agent does not have the current secrets. For a task that exports telemetry, it is also true
        every few seconds, because the agent is not notified when the task's telemetry credentials change.
        """
        launch = self._assignment().launch
        is_polled = isinstance(launch, TaskLaunch) and bool(launch.telemetries)
        is_stale = is_polled and time.monotonic() > self._tried_at + _RECHECK_SECONDS
        return not self._is_deleted and (is_stale or not self.is_complete)

    async def _fetch(self) -> None:
        async with self._lock:
            if not self._needs_fetch:
                return
            assignment = self._assignment()
            try:
                async with asyncio.timeout(_FETCH_TIMEOUT_SECONDS):
                    await self._load_replaced()
                    self._current = values_to_mask(await self._source.fetch(assignment))
            except NotFound:
                self._is_deleted = True
            except (DomainError, TimeoutError) as error:
                if not self.is_complete:
                    raise Unavailable(str(error) or "The control plane did not respond.") from error
            else:
                self.masker.update(self._current)
                self._revision = assignment.launch.secrets_revision
            finally:
                self._tried_at = time.monotonic()

    async def _load_replaced(self) -> None:
        if self._stored is None:
            secret = await self._kubernetes.get(Secret, self._name, WORKLOAD_NAMESPACE)
            self._stored = json.loads(base64.b64decode(secret.data[_REPLACED_VALUES_FILE])) if secret else []
            self.masker.update(self._stored)
