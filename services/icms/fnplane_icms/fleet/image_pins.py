"""Pins a deployment to the first image that an agent reports, if the control plane could not resolve its tag.

An agent asks for the pin before it starts an instance. If there is none, it pulls the tag and reports what it got. The
first report becomes the pin by a conditional write, and every reporter learns the winner before it serves a call.
"""

from dataclasses import dataclass
from uuid import UUID

from fnplane_contracts.fleet import WorkloadSpec
from fnplane_contracts.images import FoundImage, ImagePin, ImageSource
from fnplane_core.store import bucket_of
from fnplane_icms.fleet.notifier import ChangeNotifier
from fnplane_icms.fleet.store import DeploymentPins, FleetStore


def pin_for(pins: list[ImagePin], cluster_id: UUID) -> ImagePin | None:
    """Return the pin that applies on a cluster, or None if the cluster's next instance decides it."""
    return next((pin for pin in pins if pin.cluster_id in (None, cluster_id)), None)


def after_report(pins: list[ImagePin], cluster_id: UUID, found: FoundImage, *, per_cluster: bool) -> list[ImagePin]:
    """Return a deployment's pins, after a cluster's agent has reported what an instance found.

    An image from the registry pins every cluster, unless `per_cluster` is set. Any other image may exist only on the
    cluster that has it, and engines identify the same image differently, so each cluster then gets a pin of its own.
    """
    if pin := pin_for(pins, cluster_id):
        return [_updated(pin, found) if other is pin else other for other in pins]
    if found.is_missing:
        return pins
    is_shared = not (pins or per_cluster) and found.source is ImageSource.REGISTRY
    return [*pins, ImagePin(digest=found.digest, source=found.source, cluster_id=None if is_shared else cluster_id)]


def _updated(pin: ImagePin, found: FoundImage) -> ImagePin:
    """Return a pin after a later report.

    If a pin did not come from the image's own repository, another digest can mean two things. The tag may have moved,
    and the pin must then hold. Or the repository has a copy of the same image under a digest of its own, and lacks the
    pinned one. Only a pull of the pinned digest tells which, so the other digest is kept as a fallback.
    """
    if found.is_missing:
        if pin.digest == found.digest and pin.fallback_digest:
            return ImagePin(digest=pin.fallback_digest, cluster_id=pin.cluster_id)
        return pin
    if pin.digest == found.digest:
        return pin
    is_fallback = pin.source is not ImageSource.REGISTRY and found.source is ImageSource.REGISTRY
    return pin.changed(has_tag_moved=True, fallback_digest=found.digest if is_fallback else pin.fallback_digest)


@dataclass(frozen=True)
class ImagePins:
    """Reads and sets the pins of deployments."""

    store: FleetStore
    notifier: ChangeNotifier

    async def get(self, spec: WorkloadSpec, cluster_id: UUID) -> ImagePin | None:
        return pin_for(await self.store.pins_of(spec), cluster_id)

    async def report(
        self, spec: WorkloadSpec, workload_id: UUID, cluster_id: UUID, found: FoundImage
    ) -> ImagePin | None:
        """Record the image that an instance got, and return the pin that the instance must match."""
        version_id = spec.launch.id
        blank = DeploymentPins(deployment_id=spec.deployment_id, pins=spec.image_pins)
        before = blank

        def change(stored: DeploymentPins | None) -> DeploymentPins:
            nonlocal before
            before = stored or blank
            return before.changed(pins=after_report(before.pins, cluster_id, found, per_cluster=spec.pins_per_cluster))

        after = await self.store.image_pins.update((spec.deployment_id,), change)
        old_pin, pin = pin_for(before.pins, cluster_id), pin_for(after.pins, cluster_id)
        workload = await self.store.workloads.get(bucket_of(version_id), version_id, workload_id)
        if workload is None or workload.removed:  # The controller may already have cleaned up after the deployment.
            await self.store.image_pins.discard(spec.deployment_id)
        elif pin and (old_pin is None or old_pin.digest != pin.digest):
            self.notifier.workload_changed(spec)
            message = f"{spec.launch.image} is {pin.digest} until the version is deployed again."
            await self.notifier.record_event(version_id, None, "ImagePinned", message)
        return pin
