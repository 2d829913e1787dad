"""Creates an instance's working directory, which is its own writable copy of a bundle.

A function gets copies of the small files. The others are symbolic links to the cache, which it can read but not write.
So it starts without copying weights, and nothing that it writes changes the bundle.

A task gets copies of all files, because it would lose its work if it could not save a model over the one it loaded.
"""

import os
import shutil
from collections.abc import Generator
from itertools import accumulate
from pathlib import Path, PurePath

from fnplane_agent.artifacts.files import require_disk_space, run_steps
from fnplane_agent.bundles.cache import CachedBundle
from fnplane_agent.bundles.layout import FILE_TIME_NS
from fnplane_agent.instances.base import StartFailed
from fnplane_contracts.bundles import BundleFile, Manifest
from fnplane_contracts.errors import Invalid

MAX_COPIED_FILE_BYTES = 10 * 2**20
_MAX_COPIED_BYTES = 64 * 2**20
_FILES_PER_STEP = 200


async def populate(directory: Path, bundle: CachedBundle, tree: PurePath) -> None:
    """Fill the empty `directory` with a bundle. `tree` is the path at which the instance will see `bundle.tree`.

    The instance may run as any user, so everyone may write to the copies. Keep the parent of `directory` private.
    """
    if bundle.is_for_task:
        try:
            require_disk_space(directory, bundle.manifest.size)
        except Invalid as error:
            raise StartFailed(f"The function's copy of its folder cannot be made. {error}") from None
    await run_steps(_populate(directory, bundle, tree))


def _populate(directory: Path, bundle: CachedBundle, tree: PurePath) -> Generator[bool, None, None]:
    manifest, linked = bundle.manifest, set() if bundle.is_for_task else _linked_paths(bundle.manifest)
    for path in manifest.all_directories():
        (directory / path).mkdir(exist_ok=True)
        (directory / path).chmod(0o777)
    for count, file in enumerate(manifest.files, 1):
        if file.path in linked:
            (directory / file.path).symlink_to(tree / file.path)
        else:
            _copy(bundle.tree / file.path, directory / file.path, file)
        if count % _FILES_PER_STEP == 0 or file.size > MAX_COPIED_FILE_BYTES:
            yield True
    for link in manifest.links:
        (directory / link.path).symlink_to(link.target)


def _linked_paths(manifest: Manifest) -> set[str]:
    """Return the paths of the files that are linked instead of copied."""
    by_size = sorted(manifest.files, key=lambda file: file.size)
    totals = accumulate(file.size for file in by_size)
    linked = {
        file.path
        for file, total in zip(by_size, totals, strict=True)
        if file.size > MAX_COPIED_FILE_BYTES or total > _MAX_COPIED_BYTES
    }
    # ONNX Runtime refuses external weights whose real path is not under the real directory of their graph.
    parents = {parent for path in linked for parent in PurePath(path).parents}
    return linked | {
        file.path for file in by_size if file.path.endswith(".onnx") and PurePath(file.path).parent in parents
    }


def _copy(source: Path, destination: Path, file: BundleFile) -> None:
    if file.size:
        shutil.copyfile(source, destination)
    else:
        destination.touch()
    destination.chmod(0o777 if file.executable else 0o666)
    os.utime(destination, ns=(FILE_TIME_NS, FILE_TIME_NS))
