"""Turns a user's folder into what a function or task runs: a bundle, its pinned packages, and an image."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePosixPath

from fnplane import client
from fnplane.bundling.folder import Folder
from fnplane.bundling.requirements import Pins, Requirements, compatible_python, resolve, wanted_python
from fnplane.bundling.upload import LocalBundle
from fnplane.deploy.formatting import format_bytes
from fnplane.deploy.images import pin_or_keep
from fnplane.deploy.progress import ProgressReporter
from fnplane_contracts import errors
from fnplane_contracts.api.bundles import RuntimeChoice, RuntimeRequest
from fnplane_contracts.bundles import BundleReference, PythonEnvironment, sha256_of
from fnplane_contracts.definitions import Program
from fnplane_contracts.enums import BundleRuntime
from fnplane_contracts.workloads import Placement


@dataclass(frozen=True)
class FolderSource:
    """A folder to run, with what the user has said about its runtime and its packages."""

    folder: Folder
    requirements: Requirements | None
    runtime: BundleRuntime | None = None
    python: str | None = None
    base_image: str | None = None
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The secrets of the function or task, which may include the credential for a private package index."""


@dataclass(frozen=True)
class PackagedFolder:
    """A folder that is ready to upload, and the values for the definition of the function or task that runs it."""

    bundle: LocalBundle
    reference: BundleReference
    image: str
    runtime: BundleRuntime

    def upload(self, api: client.Client, progress: ProgressReporter) -> None:
        manifest = self.bundle.contents
        sent = self.bundle.upload(api, partial(progress.transfer, "Uploading"))
        folder = f"{len(manifest.files):,} file{'s' * (len(manifest.files) != 1)}, {format_bytes(manifest.size)}"
        uploaded = f"Uploaded {format_bytes(sent)}" if sent else "Nothing had to be uploaded"
        progress.print_line(f"The folder has {folder}. {uploaded}.")


def package_folder(
    api: client.Client,
    source: FolderSource,
    placement: Placement,
    previous: Program | None,
    progress: ProgressReporter,
    *,
    upgrade: bool = False,
) -> PackagedFolder:
    """Choose a folder's runtime, pin its image and packages, and hash its files. Nothing is uploaded yet.

    `previous` is what the function or task ran before. Its pins are kept, unless `upgrade` is set.
    """
    choice, python = _choose_runtime(api, source, placement)
    image = pin_or_keep(api, choice.container_image, previous.container_image if previous else None, progress)
    is_process = choice.runtime is BundleRuntime.PROCESS
    progress.print_line("Runtime: process." if is_process else f"Runtime: container, in {choice.container_image}.")
    if note := source.folder.left_out_note():
        progress.print_line(note)

    pins = None
    if source.requirements:
        # Any key can store pins with a container. A process has no sandbox, so it must not install those.
        keeps_pins = previous is not None and not upgrade and (previous.is_process or not is_process)
        pins = resolve(
            source.requirements,
            choice.python,
            previous=_pins_of(api, previous) if keeps_pins else None,
            secrets=source.secrets,
            has_custom_image=source.base_image is not None,
            on_resolving=partial(progress.print_line, f"Resolving {source.requirements.path.name}."),
        )
        for note in pins.notes:
            progress.print_line(note)
    with progress.transfer("Hashing", source.folder.size) as advance:
        bundle = LocalBundle(source.folder, source.folder.manifest(advance), pins.lock if pins else None)
    _check_bundle(bundle, pins)
    # A Python version alone needs no environment in the default image, which is chosen to have that version.
    needs_interpreter = python and (is_process or source.base_image or python not in choice.container_image)
    environment = (
        pins.environment if pins else PythonEnvironment(python=python) if python and needs_interpreter else None
    )
    return PackagedFolder(bundle, BundleReference(digest=bundle.digest, environment=environment), image, choice.runtime)


def _choose_runtime(api: client.Client, source: FolderSource, placement: Placement) -> tuple[RuntimeChoice, str | None]:
    """Ask the control plane where the folder should run. Also return the Python version that the user wants, if any."""

    def ask(python: str | None) -> RuntimeChoice:
        request = RuntimeRequest(
            placement=placement, runtime=source.runtime, python=python, base_image=source.base_image
        )
        try:
            body = request.model_dump(mode="json", exclude_none=True)
            return RuntimeChoice.model_validate(api.request("POST", "/v2/nvcf/runtime-choices", json=body))
        except client.NotFound as error:
            raise client.Error(f"{api.server} cannot run a folder, and may need an upgrade. {error}") from error

    python = source.python or wanted_python(source.folder.directory, source.requirements)
    choice = ask(python)
    if python is None and choice.python and source.requirements:
        allowed = compatible_python(source.requirements, choice.python)
        return (choice, None) if allowed == choice.python else (ask(allowed), allowed)
    return choice, python


def _pins_of(api: client.Client, previous: Program | None) -> Pins | None:
    bundle = previous.bundle if previous else None
    if bundle and bundle.environment and bundle.environment.lock:
        with suppress(client.NotFound):
            lock = api.download_chunk(bundle.digest, bundle.environment.lock)
            return Pins(bundle.environment, lock) if sha256_of(lock) == bundle.environment.lock else None
    return None


def _check_bundle(bundle: LocalBundle, pins: Pins | None) -> None:
    try:
        bundle.manifest.check()
    except errors.Invalid as error:
        raise client.Invalid(str(error)) from None
    paths = [*(file.path for file in bundle.contents.files), *(link.path for link in bundle.contents.links)]
    for path in pins.local_paths if pins else ():
        if not any(PurePosixPath(uploaded).is_relative_to(path) for uploaded in paths):
            raise client.Invalid(f"The requirements install {path}, which is left out of the upload.")
