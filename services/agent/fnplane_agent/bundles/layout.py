"""The layout of the cache of bundles and Python environments.

Each account has a directory of its own, and accounts share nothing:

    files/ID               each distinct file, named by its content
    parts/                 unfinished downloads
    manifests/DIGEST       a bundle's manifest
    trees/DIGEST/          a bundle's files under their own paths, as hard links to `files`
    python/GROUP/          what one group of instances has installed for one base image, or for processes:
        KEY/               an environment, which appears only when it is complete
        work/              uv's cache, and unfinished environments
        interpreters/      the Python versions that uv has downloaded
    used/                  one empty file for each tree, environment and `work`, whose time is that of its last use
    trash/                 what is being deleted

Installing runs the account's code, which can write anything, including symbolic links, inside `python/GROUP`. So only
that directory itself may be mounted in a container, and the agent must never follow a link inside it.

The instances of a group must therefore trust each other. An account's functions are one group, and its tasks are
another, because a credential may be limited to tasks. A function's versions that isolate their packages are a third.
"""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Self

from fnplane_contracts.bundles import PythonEnvironment
from fnplane_contracts.launches import FunctionLaunch, Launch

WORK_DIR, INTERPRETERS_DIR = "work", "interpreters"

FILE_TIME_NS = 946_684_800 * 10**9
"""The modification time of every file of a bundle: the start of 2000. A file with another time has been written to."""


@dataclass(frozen=True)
class BundlePaths:
    """Where an instance's bundle and environment are, relative to the cache's root."""

    account: PurePosixPath
    digest: str
    image: str
    group: str
    """Names the instances of the account that may share environments."""
    environment: PythonEnvironment | None

    @classmethod
    def of(cls, launch: Launch) -> Self:
        assert launch.bundle
        is_isolated = isinstance(launch, FunctionLaunch) and launch.isolates_packages
        group = str(launch.as_function().function_id) if is_isolated else launch.kind
        account = PurePosixPath(_key(launch.tenant))
        return cls(account, launch.bundle.digest, launch.image, group, launch.bundle.environment)

    def for_image(self, image_id: str) -> Self:
        """Return these paths with the environments of one exact image, in place of those of the image's name."""
        return replace(self, image=image_id)

    @property
    def tree(self) -> PurePosixPath:
        return self.account / "trees" / self.digest

    @property
    def manifest(self) -> PurePosixPath:
        return self.account / "manifests" / self.digest

    @property
    def python(self) -> PurePosixPath:
        return self.account / "python" / _key(self.image, self.group)

    @property
    def environment_key(self) -> str:
        """The name of the environment's directory. Bundles with the same pins share an environment."""
        environment = self.environment
        assert environment
        return _key(environment.python, environment.lock, self.digest if environment.has_local_packages else None)

    @property
    def entries(self) -> list[PurePosixPath]:
        """The directories that must stay in the cache while the instance runs."""
        return [self.tree, *([self.python / self.environment_key] if self.environment else [])]


def entries_in_use(launches: Iterable[Launch]) -> set[str]:
    """Return the cache's directories that these launches need, for `evict`."""
    return {str(entry) for launch in launches if launch.bundle for entry in BundlePaths.of(launch).entries}


def _key(*parts: str | None) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
