"""Redeploys a function each time its files change, for `fnplane deploy --watch`.

The files are polled. That works on every file system, and never looks into what is left out of the upload.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from fnplane import client
from fnplane.bundling.folder import Folder
from fnplane.deploy import following
from fnplane.deploy.desired_state import read_desired_state
from fnplane.deploy.preparation import PreparedDeploy, prepare
from fnplane.deploy.progress import ProgressReporter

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
    options: dict[str, Any],
    *,
    upgrade: bool,
    on_deployed: Callable[[PreparedDeploy, client.Rollout], None],
) -> NoReturn:
    """Deploy a function now and after each change, until interrupted. A failed deploy is reported, and not fatal."""
    read_desired_state(file, deployment, os.environ, lambda: None)  # Exit at once if there is nothing to watch.
    files, progress, registered = WatchedFiles(file, deployment), ProgressReporter(), list[client.Rollout]()
    has_changed = False

    def abandon_if_changed(rollout: client.Rollout) -> None:
        nonlocal has_changed
        if not has_changed and rollout.ended_at is None and (has_changed := files.has_changed()):
            progress.print_line("Its files changed while it was starting.")
            with suppress(client.Conflict):  # The new version already has the calls.
                api.abandon_rollout(rollout)

    while True:
        try:
            prepared = prepare(api, file, deployment, options, progress, upgrade=upgrade)
            rollout = following.submit_deploy(api, prepared, None, progress)
            if rollout.is_new_version:
                registered.append(rollout)
            on_deployed(prepared, following.follow(api, rollout, progress, on_poll=abandon_if_changed))
            upgrade = False
        except client.Unauthenticated:
            raise
        except client.Error as error:
            progress.print_line(str(error), "red")
        _delete_old_versions(api, registered)
        progress.print_line("Watching for changes. Ctrl-C stops watching, and leaves the function deployed.", "dim")
        while not (has_changed or files.has_changed()):
            time.sleep(_SETTLE_SECONDS)
        files.settle()
        has_changed = False


def _delete_old_versions(api: client.Client, registered: list[client.Rollout]) -> None:
    """Delete the unneeded versions that watching has made, except the newest few, as each counts against a quota."""
    for rollout in registered[:-_KEPT_VERSIONS]:
        with suppress(client.Error):  # The credential may not delete, or the control plane may be down for now.
            with suppress(client.NotFound):
                if rollout.version_id in api.needed_versions(function := api.function(rollout.function_id)):
                    continue
                api.delete(function.version(str(rollout.version_id)))
            registered.remove(rollout)
