"""Redeploys a function each time its files change, for `fnplane deploy --watch`.

The files are polled. That works on every file system, and never looks into what is left out of the upload.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from fnplane import client
from fnplane.bundling.folder import Folder
from fnplane.deploy import rollout
from fnplane.deploy.desired_state import read_desired_state
from fnplane.deploy.function_client import needed_versions
from fnplane.deploy.plan import RolloutOptions
from fnplane.deploy.progress import ProgressReporter
from fnplane.deploy.runner import RolloutHooks

_POLL_SECONDS, _SETTLE_SECONDS = 0.25, 0.1
_KEPT_VERSIONS = 3


class WatchedFiles:
    """Detects changes to a function's description, and to the folder that it uploads or builds."""

    def __init__(self, file: Path, deployment: Path | None) -> None:
        self._file, self._deployment = file, deployment
        self._next_poll_at = 0.0
        self._deployed = self._snapshot()

    def has_changed(self) -> bool:
        """Return whether the files have changed. A large folder is looked at less often, to spare the CPU."""
        if (started_at := time.monotonic()) < self._next_poll_at:
            return False
        snapshot = self._snapshot()
        self._next_poll_at = time.monotonic() + max(_POLL_SECONDS, 4 * (time.monotonic() - started_at))
        return snapshot != self._deployed

    def settle(self) -> None:
        """Wait until the files stop changing, as an editor or a copy may write in steps, and remember their state."""
        self._deployed = self._snapshot()
        while True:
            time.sleep(_SETTLE_SECONDS)
            if self._deployed == (snapshot := self._snapshot()):
                return
            self._deployed = snapshot

    def _snapshot(self) -> object:
        try:
            desired = read_desired_state(self._file, self._deployment, os.environ, lambda: None)
            return desired, desired.build_context and Folder.scan(desired.build_context)
        except client.Error as error:
            return str(error)


def deploy_on_changes(
    api: client.Client,
    file: Path,
    deployment: Path | None,
    options: RolloutOptions,
    *,
    upgrade: bool,
    on_deployed: Callable[[rollout.RolloutResult], None],
) -> NoReturn:
    """Deploy a function now and after each change, until interrupted. A failed deploy is reported, and not fatal."""
    read_desired_state(file, deployment, os.environ, lambda: None)  # Exit at once if there is nothing to watch.
    files, progress, registered = WatchedFiles(file, deployment), ProgressReporter(), list[client.Version]()
    is_superseded = False

    def check_for_change() -> bool:
        nonlocal is_superseded
        is_superseded = is_superseded or files.has_changed()
        return is_superseded

    hooks = RolloutHooks(is_superseded=check_for_change, on_registered=registered.append)
    while True:
        try:
            on_deployed(rollout.deploy(api, file, deployment, options, upgrade=upgrade, hooks=hooks))
            upgrade = False
        except client.Unauthenticated:
            raise
        except client.Error as error:
            progress.print_line(str(error), "red")
        _delete_old_versions(api, registered)
        progress.print_line("Watching for changes. Ctrl-C stops watching, and leaves the function deployed.", "dim")
        while not check_for_change():
            time.sleep(_SETTLE_SECONDS)
        files.settle()
        is_superseded = False


def _delete_old_versions(api: client.Client, registered: list[client.Version]) -> None:
    """Delete the unneeded versions that watching has made, except the newest few, as each counts against a quota."""
    for version in registered[:-_KEPT_VERSIONS]:
        with suppress(client.Error):  # The credential may not delete, or the control plane may be down for now.
            with suppress(client.NotFound):
                if version.id in needed_versions(api, api.function(version.function_id)):
                    continue
                api.delete(version)
            registered.remove(version)
