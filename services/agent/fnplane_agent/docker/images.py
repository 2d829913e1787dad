"""Pulls the image for an instance with the credentials of the instance's account.

All accounts share the engine's image cache, so a cached image does not prove that an account may use it. Every start
therefore pulls, which downloads only missing layers. Images under `localhost/` belong to the host and are never pulled.
"""

import hashlib
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from fnplane_agent.docker.engine import Engine, Missing, Refused
from fnplane_agent.instance import StartFailed
from fnplane_agent.pulls import OUTAGE
from fnplane_agent.registries import check_registry
from fnplane_agent.secrets import RegistryLogin, SecretSource
from fnplane_core.clients.agent_link import Assignment, RuntimeEvent
from fnplane_core.clock import utc_now
from fnplane_core.files import write_atomically
from fnplane_core.outbound import Outbound
from fnplane_core.workloads import canonical_registry, registry_of

_OWN = "localhost"
_REFERENCE = re.compile(r"[\w\[][\w.:\]-]*(/[a-z0-9][a-z0-9._-]*)+(:\w[\w.-]*)?(@\w+:[0-9a-f]+)?", re.ASCII)


def full_name(image: str) -> str:
    """Return an image name with its registry added. Raises `StartFailed` if the name is malformed.

    An engine could take an unqualified name for an image id, or for a similar name in its cache.
    """
    registry, (first, slash, rest) = registry_of(image), image.partition("/")
    path = rest if slash and canonical_registry(first) == registry else image
    name = f"{registry}/library/{path}" if registry == "docker.io" and "/" not in path else f"{registry}/{path}"
    if not _REFERENCE.fullmatch(name):
        raise StartFailed(f"{image} is not the name of an image.")
    return name


class Images:
    """Pulls images, and falls back to the account's last successful pull while a registry is down."""

    def __init__(self, engine: Engine, secrets: SecretSource, outbound: Outbound, receipts: Path) -> None:
        self._engine = engine
        self._secrets = secrets
        self._outbound = outbound
        self._receipts = receipts
        """A directory with one file for each account and image name, which holds the id of the image last pulled."""
        receipts.mkdir(mode=0o700, exist_ok=True)

    async def obtain(self, assignment: Assignment, note: Callable[[RuntimeEvent], None]) -> str:
        """Make the instance's image available on the host, and return its id. Raises `StartFailed`."""
        name = full_name(assignment.launch.image)
        if registry_of(name) == _OWN:
            try:
                return await self._engine.image_id(name)
            except Missing:
                raise StartFailed(f"The host has no image {name}, and none under {_OWN}/ is ever pulled.") from None
        await check_registry(name, self._outbound)
        logins = await self._secrets.registry_logins(assignment)
        receipt = self._receipts / hashlib.sha256(f"{assignment.launch.tenant} {name}".encode()).hexdigest()
        note(_event("Pulling", f"Pulling image {name}."))
        began = time.monotonic()
        if (refusal := await self._pull(name, logins)) is None:
            image_id = await self._engine.image_id(name)
            receipt.unlink(missing_ok=True)
            with suppress(OSError):  # The file is needed only while the registry is down.
                write_atomically(receipt, image_id, durable=False)
            note(_event("Pulled", f"Pulled image {name} in {time.monotonic() - began:.1f} s."))
            return image_id
        if OUTAGE.search(refusal):
            with suppress(FileNotFoundError, Refused):
                image_id = await self._engine.image_id(receipt.read_text())
                note(_event("Pulled", f"Using image {name} as it was last pulled, since: {refusal}."))
                return image_id
        raise StartFailed(f"The image {name} cannot be pulled {_means(assignment, logins)}: {refusal}.")

    async def _pull(self, name: str, logins: list[RegistryLogin]) -> str | None:
        """Try to pull with each of the credentials, then anonymously, which works for a public image.

        Return None on success, or the first error message if every attempt fails.
        """
        refusals = []
        for login in (*logins, None):
            try:
                await self._engine.pull(name, login)
            except Refused as refusal:
                refusals.append(str(refusal)[:600])
            else:
                return None
        return refusals[0]


def _means(assignment: Assignment, logins: list[RegistryLogin]) -> str:
    """Return the part of a pull error that says which credentials were used.

    Podman reports a wrong password as "not found", so the engine's message alone would mislead.
    """
    image = assignment.launch.image
    if logins:
        return f"with the account's credentials for {registry_of(image)} (check the name, and the password)"
    hint = "" if "/" in image else f" (tag an image that was built on the host as {_OWN}/{image})"
    return f"without credentials, and the account has none for {registry_of(image)}{hint}"


def _event(reason: str, message: str) -> RuntimeEvent:
    return RuntimeEvent(key=str(uuid4()), time=utc_now(), reason=reason, message=message[:2000])
