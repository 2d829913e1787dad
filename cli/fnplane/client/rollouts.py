"""The client's methods for rollouts. A rollout is a deploy, rollback or undeploy that the control plane runs."""

import time
from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, TypedDict, TypeVar, Unpack, overload
from uuid import uuid4

from fnplane.client.errors import Conflict, Error, Invalid, TimedOut, Unavailable, Unreachable
from fnplane.client.functions import version_path
from fnplane.client.models import Deployment, Function, Json, NestedModel, ResponseModel, Version
from fnplane.client.session import path_segment
from fnplane.client.sharing import SharingMethods

T = TypeVar("T")

_MAX_OUTAGE_SECONDS = 120
_MAX_POLL_SECONDS = 1.0


class RolloutEvent(NestedModel, frozen=True, kw_only=True):
    """Something that happened during a rollout."""

    number: int
    time: datetime
    reason: str
    message: str


class RolloutPlan(ResponseModel, frozen=True, kw_only=True):
    """What a rollout would do."""

    name: str
    function_id: str | None = None
    version_id: str | None = None
    is_new_version: bool = False
    changes: list[str]
    steps: list[str]
    warnings: list[str]
    message: str
    blocked_by: str | None = None


class Rollout(RolloutPlan, frozen=True, kw_only=True):
    """A rollout and its progress."""

    id: str
    function_id: str
    action: str
    status: str
    waiting_for: str | None = None
    events: list[RolloutEvent]
    started_by: str
    created_at: datetime
    ended_at: datetime | None = None

    @property
    def is_settled(self) -> bool:
        """Whether the rollout has ended, or is a canary that waits for a person or for more calls."""
        if self.status != "CANARY":
            return self.ended_at is not None
        return not self.raw["options"].get("auto") or any(event.reason == "NoVerdict" for event in self.events)


class RolloutFailed(Error):
    """A rollout has failed, or was abandoned or superseded. `rollout` holds its events."""

    rollout: Rollout


class RolloutOptions(TypedDict, total=False):
    """The keyword arguments of a rollback."""

    keep_warm: timedelta | None
    replace: bool
    wait: bool
    """Whether to wait for the rollout, which is the default. It goes on either way."""
    idempotency_key: str | None
    on_progress: Callable[[Rollout], None] | None


class DeployOptions(RolloutOptions, total=False):
    """The keyword arguments of a deploy from a folder."""

    canary: int | None
    auto: timedelta | None
    upgrade: bool


def option_fields(options: RolloutOptions | DeployOptions) -> dict[str, Any]:
    """Return the options that are fields of a rollout request, as the API's JSON."""
    names = {"canary": "canary", "auto": "auto", "keep_warm": "keepWarm", "replace": "replace"}
    return {
        names[name]: f"PT{value.total_seconds():.3f}S" if isinstance(value, timedelta) else value
        for name, value in options.items()
        if name in names and value is not None and value is not False
    }


class RolloutMethods(SharingMethods):
    """The client's methods that deploy and roll back functions."""

    @overload
    async def deploy(self, version: Version, *specifications: Json, keep_image: bool = False) -> Deployment: ...
    @overload
    async def deploy(self, folder: str | PathLike[str], /, **options: Unpack[DeployOptions]) -> Rollout: ...
    async def deploy(self, version: Any, *specifications: Json, **options: Any) -> Deployment | Rollout:
        """Deploy a folder or a description file as `fnplane deploy` does, or deploy one registered version.

        A folder gets a rollout. This method waits for it, and raises `RolloutFailed` unless it succeeds.

        A `Version` is deployed at once, beside any others, and this method does not wait for its instances. Each
        specification is one item of the API's `deploymentSpecifications`. With `keep_image`, a version that names its
        image by a tag runs the image of its last deployment, whatever the tag names now.
        """
        if isinstance(version, Version):
            return await self._deploy_version(version, specifications, **options)
        if specifications:
            raise Invalid("A folder's description file says how to deploy it, so it takes no specifications.")
        return await self._deploy_folder(Path(version), _checked(options, DeployOptions))

    async def rollback(
        self, function: Function | str, to: Version | str | None = None, **options: Unpack[RolloutOptions]
    ) -> Rollout:
        """Undo a function's last change as `fnplane rollback` does, or return to the version `to`.

        This method waits for the rollout, and raises `RolloutFailed` unless it succeeds.
        """
        function = function if isinstance(function, Function) else await self.function(function)
        version = function.version(to) if isinstance(to, str) else to
        request = {"action": "ROLLBACK", "functionId": function.id, "versionId": version and version.id}
        request |= option_fields(_checked(options, RolloutOptions))
        return await self._finish(await self.start_rollout(request, options.get("idempotency_key")), options)

    async def plan_rollout(self, request: Json) -> RolloutPlan:
        """Return what a rollout would do, without changing anything. `request` is the API's JSON request body."""
        return RolloutPlan.of((await self._nvcf_request("POST", "rollouts/plan", json=request))["plan"])

    async def start_rollout(
        self, request: Json, idempotency_key: str | None = None, *, on_wait: Callable[[Rollout], None] | None = None
    ) -> Rollout:
        """Start a rollout, and return without waiting for it. `request` is the API's JSON request body.

        If another rollout of the function is in progress, first wait for that one, and pass it to `on_wait`.
        """
        if idempotency_key is not None and not (idempotency_key.isascii() and idempotency_key.isprintable()):
            raise Invalid("An idempotency key must be printable ASCII text.")
        headers = {"idempotency-key": (idempotency_key or "").strip() or str(uuid4())}
        send = partial(self._nvcf_request, "POST", "rollouts", json=request, headers=headers)
        refusal = None
        while True:
            try:
                return Rollout.of((await self._through_outage(send))["rollout"])
            except Conflict as conflict:
                blocker = (await self._through_outage(partial(self.plan_rollout, request))).blocked_by
                if not blocker and refusal == str(conflict):
                    raise
                refusal = str(conflict)
            if blocker:
                await self._poll(
                    await self.rollout(blocker), on_wait, lambda it: it.is_settled or it.status == "CANARY"
                )

    async def wait_for_rollout(self, rollout: Rollout, on_progress: Callable[[Rollout], None] | None = None) -> Rollout:
        """Wait until a rollout has succeeded, or is a canary that waits. Otherwise raise `RolloutFailed`."""
        rollout = await self._poll(rollout, on_progress, lambda it: it.is_settled)
        if rollout.status in ("SUCCEEDED", "CANARY"):
            return rollout
        failed = RolloutFailed(rollout.message)
        failed.rollout = rollout
        raise failed

    async def rollout(self, id: str) -> Rollout:
        """Fetch a rollout's current state."""
        return Rollout.of((await self._nvcf_request("GET", f"rollouts/{path_segment(id)}"))["rollout"])

    async def rollouts(self, function: Function | str | None = None) -> list[Rollout]:
        """List the latest rollouts of the account or of one function, newest first."""
        params = {"functionId": await self._function_id(function) if function else None}
        return [Rollout.of(it) for it in (await self._nvcf_request("GET", "rollouts", params=params))["rollouts"]]

    async def promote_rollout(self, rollout: Rollout) -> Rollout:
        """Start to give a canary all the calls."""
        return Rollout.of((await self._nvcf_request("POST", f"rollouts/{path_segment(rollout.id)}/promote"))["rollout"])

    async def abandon_rollout(self, rollout: Rollout) -> Rollout:
        """Start to undo a rollout that is in progress."""
        return Rollout.of((await self._nvcf_request("POST", f"rollouts/{path_segment(rollout.id)}/abandon"))["rollout"])

    async def needed_versions(self, function: Function | str) -> set[str]:
        """Return the ids of a function's versions that are deployed, or that a rollback would return to."""
        path = f"rollouts/functions/{await self._function_id(function)}/needed-versions"
        return set((await self._nvcf_request("GET", path))["versionIds"])

    async def _deploy_version(self, version: Version, specs: tuple[Json, ...], keep_image: bool = False) -> Deployment:
        path, body = f"deployments/{version_path(version)}", {"deploymentSpecifications": specs}
        response = await self._nvcf_request("POST", path, json=body, params={"keepImage": keep_image})
        return Deployment.of(response["deployment"])

    async def _deploy_folder(self, folder: Path, options: DeployOptions) -> Rollout:
        from fnplane.deploy.preparation import prepare_quietly  # Imported late, as it loads pydantic and more.

        session, fields, upgrade = self._session, option_fields(options), options.get("upgrade", False)
        prepared = await session.in_thread(
            partial(prepare_quietly, session.name, session.context, folder, fields, upgrade)
        )
        rollout = await self.start_rollout(prepared.request, options.get("idempotency_key"))
        if prepared.authorized_parties:
            await self.share(rollout.function_id, prepared.authorized_parties)
        return await self._finish(rollout, options)

    async def _finish(self, rollout: Rollout, options: RolloutOptions) -> Rollout:
        return (
            await self.wait_for_rollout(rollout, options.get("on_progress")) if options.get("wait", True) else rollout
        )

    async def _poll(
        self, rollout: Rollout, on_progress: Callable[[Rollout], None] | None, is_done: Callable[[Rollout], bool]
    ) -> Rollout:
        pause = 0.1
        while True:
            if on_progress:
                on_progress(rollout)
            if is_done(rollout):
                return rollout
            await self._session.sleep(pause := min(_MAX_POLL_SECONDS, pause * 1.05))
            rollout = await self._through_outage(partial(self.rollout, rollout.id))

    async def _through_outage(self, request: Callable[[], Awaitable[T]]) -> T:
        """Send a request that is safe to repeat, and repeat it while the control plane is briefly down."""
        deadline = time.monotonic() + _MAX_OUTAGE_SECONDS
        while True:
            try:
                return await request()
            except (Unavailable, Unreachable, TimedOut):
                if time.monotonic() > deadline:
                    raise
            await self._session.sleep(_MAX_POLL_SECONDS)


def _checked(options: Any, kind: type[T]) -> T:
    """Return keyword arguments as they are. Raise `TypeError` for a misspelt one, which would otherwise be ignored."""
    if unknown := options.keys() - kind.__annotations__.keys():
        raise TypeError(f"There is no option {min(unknown)}.")
    checked: T = options
    return checked
