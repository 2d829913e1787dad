"""Pulls the image for an instance with the credentials of the instance's account.

All accounts share the container engine's image cache, so an account might find an image there that it is not allowed to
pull. Every start therefore pulls the image again, which checks access and downloads only the missing layers. Images
whose names start with `localhost/` exist only on the host, and are never pulled.
"""

import hashlib
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from fnplane_agent.instances.base import StartFailed
from fnplane_agent.instances.secrets import RegistryLogin, SecretSource
from fnplane_agent.runtimes.docker.engine import ContainerEngine, EngineError, EngineNotFound
from fnplane_agent.runtimes.registries import REGISTRY_OUTAGE, check_registry
from fnplane_contracts.agents import Assignment, RuntimeEvent
from fnplane_contracts.workloads import canonical_registry, registry_of
from fnplane_core.clock import utc_now
from fnplane_core.files import write_atomically
from fnplane_core.net.egress import EgressGuard

_LOCAL_REGISTRY = "localhost"
_IMAGE_REFERENCE = re.compile(r"[\w\[][\w.:\]-]*(/[a-z0-9][a-z0-9._-]*)+(:\w[\w.-]*)?(@\w+:[0-9a-f]+)?", re.ASCII)


def qualified_image_name(image: str) -> str:
    """Return an image's full name, including its registry. Raises `StartFailed` if the name is malformed.

    The full name is needed because Docker or Podman could mistake a short name for an image id, or match it to a
    different cached image.
    """
    registry, (first, slash, rest) = registry_of(image), image.partition("/")
    path = rest if slash and canonical_registry(first) == registry else image
    name = f"{registry}/library/{path}" if registry == "docker.io" and "/" not in path else f"{registry}/{path}"
    if not _IMAGE_REFERENCE.fullmatch(name):
        raise StartFailed(f"{image} is not the name of an image.")
    return name


class ImagePuller:
    """Pulls images for instances.

    If the registry is down, an instance starts from a cached image instead. That is allowed only for the exact image
    that the instance's own account last pulled under that name.
    """

    def __init__(
        self, engine: ContainerEngine, secrets: SecretSource, egress_guard: EgressGuard, last_pulls: Path
    ) -> None:
        self._engine = engine
        self._secrets = secrets
        self._egress_guard = egress_guard
        self._last_pulls = last_pulls
        """A directory that records the id of the image last pulled, in one file for each account and image name.

        The files are needed only while a registry is down, to find the copy of an image that is already on the host.
        """
        last_pulls.mkdir(mode=0o700, exist_ok=True)

    async def ensure_image(self, assignment: Assignment, record_event: Callable[[RuntimeEvent], None]) -> str:
        """Make the instance's image available on the host, and return its id. Raises `StartFailed`."""
        name = qualified_image_name(assignment.launch.image)
        if registry_of(name) == _LOCAL_REGISTRY:
            try:
                return await self._engine.image_id(name)
            except EngineNotFound:
                raise StartFailed(
                    f"The host has no image {name}, and none under {_LOCAL_REGISTRY}/ is ever pulled."
                ) from None
        await check_registry(name, self._egress_guard)
        credentials = await self._secrets.registry_credentials(assignment)
        last_pull = self._last_pulls / hashlib.sha256(f"{assignment.launch.tenant} {name}".encode()).hexdigest()
        record_event(_event("Pulling", f"Pulling image {name}."))
        started_at = time.monotonic()
        if (error := await self._pull(name, credentials)) is None:
            image_id = await self._engine.image_id(name)
            last_pull.unlink(missing_ok=True)
            with suppress(OSError):  # The file is needed only while the registry is down.
                write_atomically(last_pull, image_id, durable=False)
            record_event(_event("Pulled", f"Pulled image {name} in {time.monotonic() - started_at:.1f} s."))
            return image_id
        if REGISTRY_OUTAGE.search(error):
            with suppress(FileNotFoundError, EngineError):
                image_id = await self._engine.image_id(last_pull.read_text())
                record_event(_event("Pulled", f"Using image {name} as it was last pulled, since: {error}."))
                return image_id
        raise StartFailed(
            f"The image {name} cannot be pulled {_describe_credentials(assignment, credentials)}: {error}."
        )

    async def _pull(self, name: str, credentials: list[RegistryLogin]) -> str | None:
        """Try to pull with each of the credentials, then anonymously, which works for a public image.

        Return None on success, or the first error message if every attempt fails.
        """
        errors = []
        for candidate in (*credentials, None):
            try:
                await self._engine.pull(name, candidate)
            except EngineError as error:
                errors.append(str(error)[:600])
            else:
                return None
        return errors[0]


def _describe_credentials(assignment: Assignment, credentials: list[RegistryLogin]) -> str:
    """Return a remark for the error of a failed image pull, which says whether the account had credentials to try.

    Podman reports a wrong password as "not found", so without this remark the user would not suspect the credentials.
    """
    image = assignment.launch.image
    if credentials:
        return f"with the account's credentials for {registry_of(image)} (check the name, and the password)"
    hint = "" if "/" in image else f" (tag an image that was built on the host as {_LOCAL_REGISTRY}/{image})"
    return f"without credentials, and the account has none for {registry_of(image)}{hint}"


def _event(reason: str, message: str) -> RuntimeEvent:
    return RuntimeEvent(key=str(uuid4()), time=utc_now(), reason=reason, message=message[:2000])
