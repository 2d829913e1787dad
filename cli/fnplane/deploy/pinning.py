"""Completes a function's definition with the exact contents that it will run: a bundle and an image's digest."""

from dataclasses import replace

from fnplane import client
from fnplane.deploy.desired_state import DesiredState
from fnplane.deploy.images import build_and_push, pin_or_keep
from fnplane.deploy.progress import ProgressReporter
from fnplane.deploy.source import PackagedFolder, package_folder
from fnplane_contracts.api.functions import FunctionDefinition
from fnplane_contracts.workloads import Placement


def pin_contents(
    api: client.Client,
    desired: DesiredState,
    previous: FunctionDefinition | None,
    progress: ProgressReporter,
    *,
    dry_run: bool,
    upgrade: bool,
) -> tuple[DesiredState, PackagedFolder | None]:
    """Return `desired` with its image and bundle named by content, and the folder to upload, if there is one."""
    definition, folder = desired.definition, None
    if desired.source:
        placement = Placement.from_request(desired.specs[0])
        folder = package_folder(api, desired.source, placement, previous, progress, upgrade=upgrade)
        definition = definition.changed(container_image=folder.image, bundle=folder.reference)
        try:
            definition.check_command()  # A process has more reserved variables than a container.
        except ValueError as error:
            raise client.Invalid(f"{error}.") from None
    elif (image := definition.container_image) and desired.build_context:
        definition = definition.changed(container_image=build_and_push(desired.build_context, image, dry_run=dry_run))
        if dry_run:
            progress.print_line("A dry run builds nothing, so it takes the image to have changed.")
    elif image:
        pinned = pin_or_keep(api, image, previous.container_image if previous else None, progress)
        definition = definition.changed(container_image=pinned)
    return replace(desired, definition=definition), folder
