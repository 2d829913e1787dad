"""Creates an instance's working directory, which is its own writable copy of a bundle.

Small files are copied. The others are symbolic links to the cache, which the instance can read but not write. So an
instance starts without copying weights, and nothing that it writes changes the bundle.
"""

import os
import shutil
from collections.abc import Generator
from pathlib import Path, PurePath

from fnplane_agent.artifacts.files import run_steps
from fnplane_agent.bundles.cache import CachedBundle
from fnplane_agent.bundles.layout import FILE_TIME_NS
from fnplane_contracts.bundles import BundleFile, Manifest

MAX_COPIED_FILE_BYTES = 10 * 2**20
_MAX_COPIED_BYTES = 64 * 2**20
_FILES_PER_STEP = 200


async def populate(directory: Path, bundle: CachedBundle, tree: PurePath) -> None:
    """Fill the empty `directory` with a bundle. `tree` is the path at which the instance will see `bundle.tree`.

    The instance may run as any user, so everyone may write to the copies. Keep the parent of `directory` private.
    """
    await run_steps(_populate(directory, bundle, tree))


def _populate(directory: Path, bundle: CachedBundle, tree: PurePath) -> Generator[bool, None, None]:
    manifest, copied = bundle.manifest, 0
    for path in _directories(manifest):
        (directory / path).mkdir(exist_ok=True)
        (directory / path).chmod(0o777)
    for count, file in enumerate(sorted(manifest.files, key=lambda file: file.size), 1):
        if file.size <= MAX_COPIED_FILE_BYTES and (copied := copied + file.size) <= _MAX_COPIED_BYTES:
            _copy(bundle.tree / file.path, directory / file.path, file)
        else:
            (directory / file.path).symlink_to(tree / file.path)
        if count % _FILES_PER_STEP == 0:
            yield True
    for link in manifest.links:
        (directory / link.path).symlink_to(link.target)


def _directories(manifest: Manifest) -> list[PurePath]:
    """Return all of a bundle's directories, including its root, with each after its parent."""
    paths = [*(file.path for file in manifest.files), *(link.path for link in manifest.links)]
    innermost = {PurePath(), *map(PurePath, manifest.directories), *(PurePath(path).parent for path in paths)}
    return sorted({each for path in innermost for each in (path, *path.parents)})


def _copy(source: Path, destination: Path, file: BundleFile) -> None:
    if file.size:
        shutil.copyfile(source, destination)
    else:
        destination.touch()
    destination.chmod(0o777 if file.executable else 0o666)
    os.utime(destination, ns=(FILE_TIME_NS, FILE_TIME_NS))
