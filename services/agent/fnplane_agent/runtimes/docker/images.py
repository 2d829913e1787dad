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
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from fnplane_agent.instances.base import StartFailed
from fnplane_agent.instances.secrets import RegistryLogin, SecretSource
from fnplane_agent.runtimes.docker.engine import ContainerEngine, EngineError, EngineNotFound
from fnplane_agent.runtimes.registries import REGISTRY_OUTAGE, check_registry
from fnplane_contracts.agents import Assignment, RuntimeEvent
from fnplane_contracts.images import LOCAL_REGISTRY, FoundImage, ImageSource, by_digest, qualified_name
from fnplane_contracts.workloads import registry_of
from fnplane_core.clock import utc_now
from fnplane_core.files import write_atomically
from fnplane_core.net.egress import EgressGuard

_IMAGE_REFERENCE = re.compile(r"[\w\[][\w.:\]-]*(/[a-z0-9][a-z0-9._-]*)+(:\w[\w.-]*)?(@\w+:[0-9a-f]+)?", re.ASCII)


def qualified_image_name(image: str) -> str:
    """Return an image's full name, including its registry. Raises `StartFailed` if the name is malformed.

    The full name is needed because Docker or Podman could mistake a short name for an image id, or match it to a
    different cached image.
    """
    name = qualified_name(image)
    if not _IMAGE_REFERENCE.fullmatch(name):
        raise StartFailed(f"{image} is not the name of an image.")
    return name


@dataclass(frozen=True)
class _Image:
    """An image on the host."""

    id: str
    digest: str | None
    """The image's digest in the repository that it was pulled from, or None if that is not known."""

    @property
    def identity(self) -> FoundImage:
        return FoundImage(digest=self.digest) if self.digest else FoundImage(digest=self.id, source=ImageSource.HOST)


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
        """Make the instance's image available on the host, and return its id. Raises `StartFailed`.

        If a function names its image by a tag, the result is the image that the function's deployment is pinned to.
        """
        name = qualified_image_name(assignment.launch.image)
        if not assignment.launch.needs_image_pin:
            return (await self._fetch(name, assignment, record_event)).id
        icms, cluster_id = self._secrets.icms, self._secrets.cluster_id
        if (pin := await icms.image_pin(cluster_id, assignment.instance_id)) is None:
            image = await self._fetch(name, assignment, record_event)
            pin = await icms.report_image(cluster_id, assignment.instance_id, image.identity)
            if pin is None or pin.digest == image.identity.digest:
                return image.id
        if pin.source is not ImageSource.HOST:
            return (await self._fetch(by_digest(name, pin.digest), assignment, record_event)).id
        try:
            return await self._engine.image_id(pin.digest)
        except EngineNotFound:
            raise StartFailed(
                f"The deployment is pinned to {name} as it was ({pin.digest}), and the host no longer has that image. "
                "Undeploy the version and deploy it again, to run the current image."
            ) from None

    async def _fetch(self, name: str, assignment: Assignment, record_event: Callable[[RuntimeEvent], None]) -> _Image:
        """Pull an image or, if it is local or its registry is down, find it on the host."""
        if registry_of(name) == LOCAL_REGISTRY:
            try:
                return _Image(await self._engine.image_id(name), None)
            except EngineNotFound:
                raise StartFailed(
                    f"The host has no image {name}, and none under {LOCAL_REGISTRY}/ is ever pulled."
                ) from None
        await check_registry(name, self._egress_guard)
        credentials = await self._secrets.registry_credentials(assignment)
        record_event(_event("Pulling", f"Pulling image {name}."))
        started_at = time.monotonic()
        try:
            digest = await self._pull(name, credentials)
        except EngineError as failure:
            error = str(failure)[:600]
        else:
            image_id = await self._engine.image_id(by_digest(name, digest))  # Another pull may have moved the tag.
            if digest is None and assignment.launch.needs_image_pin and "@" not in name:
                digest = await self._find_digest(name, image_id, credentials)
            image = _Image(image_id, digest)
            self._record_pull(assignment, name, image)
            record_event(_event("Pulled", f"Pulled image {name} in {time.monotonic() - started_at:.1f} s."))
            return image
        if REGISTRY_OUTAGE.search(error):
            with suppress(FileNotFoundError, EngineError):
                image = await self._last_pulled(assignment, name)
                record_event(_event("Pulled", f"Using image {name} as it was last pulled, since: {error}."))
                return image
        raise StartFailed(
            f"The image {name} cannot be pulled {_describe_credentials(assignment, credentials)}: {error}."
        )

    async def _pull(self, name: str, credentials: list[RegistryLogin]) -> str | None:
        """Try to pull with each of the credentials, then anonymously, which works for a public image.

        Return the digest if the engine reports it. If every attempt fails, raise the first `EngineError`.
        """
        errors = []
        for candidate in (*credentials, None):
            try:
                return await self._engine.pull(name, candidate)
            except EngineError as error:
                errors.append(error)
        raise errors[0]

    async def _find_digest(self, name: str, image_id: str, credentials: list[RegistryLogin]) -> str | None:
        """Return a digest by which an image that was just pulled by its tag can be pulled again, if there is one.

        Podman does not say which digest it pulled, and those that it lists may be from other repositories with the same
        image. Each is therefore tried, which downloads no layer.
        """
        for digest in await self._engine.digests_of(image_id):
            with suppress(EngineError):
                await self._pull(by_digest(name, digest), credentials)
                return digest
        return None

    async def _last_pulled(self, assignment: Assignment, name: str) -> _Image:
        """Return the image that the account last pulled by a name. Raises `FileNotFoundError` or `EngineError`."""
        image_id = await self._engine.image_id(self._last_pull(assignment, name).read_text())
        digests = await self._engine.digests_of(image_id)
        return _Image(
            image_id, next((it for it in digests if self._last_pull(assignment, by_digest(name, it)).exists()), None)
        )

    def _record_pull(self, assignment: Assignment, name: str, image: _Image) -> None:
        """Note that the account has pulled an image, under its name and under the digest that a pin will ask for."""
        for each in {name, by_digest(name, image.digest)}:
            self._last_pull(assignment, each).unlink(missing_ok=True)
            with suppress(OSError):  # The file is needed only while the registry is down.
                write_atomically(self._last_pull(assignment, each), image.id, durable=False)

    def _last_pull(self, assignment: Assignment, name: str) -> Path:
        return self._last_pulls / hashlib.sha256(f"{assignment.launch.tenant} {name}".encode()).hexdigest()


def _describe_credentials(assignment: Assignment, credentials: list[RegistryLogin]) -> str:
    """Return a remark for the error of a failed image pull, which says whether the account had credentials to try.

    Podman reports a wrong password as "not found", so without this remark the user would not suspect the credentials.
    """
    image = assignment.launch.image
    if credentials:
        return f"with the account's credentials for {registry_of(image)} (check the name, and the password)"
    hint = "" if "/" in image else f" (tag an image that was built on the host as {LOCAL_REGISTRY}/{image})"
    return f"without credentials, and the account has none for {registry_of(image)}{hint}"


def _event(reason: str, message: str) -> RuntimeEvent:
    return RuntimeEvent(key=str(uuid4()), time=utc_now(), reason=reason, message=message[:2000])
