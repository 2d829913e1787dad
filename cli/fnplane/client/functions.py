"""The client's methods for functions, versions, deployments and traffic splits."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from fnplane.client.errors import NotFound
from fnplane.client.lookup import find_one, is_uuid
from fnplane.client.models import Deployment, Function, Json, Specification, Stats, Summary, Traffic, Version
from fnplane.client.session import ApiSession, path_segment

_MIN_SHARED_PREFIX_LENGTH = 8


def version_path(version: Version) -> str:
    return f"functions/{path_segment(version.function_id)}/versions/{path_segment(version.id)}"


class FunctionMethods:
    """The client's methods that manage functions.

    Wherever a method has a `function` argument, it accepts a `Function` object, a function's name or its id.
    """

    _session: ApiSession

    async def functions(self) -> list[Function]:
        """List the account's own functions and those shared with it, sorted by name."""
        return _group_by_function(await self._nvcf_request("GET", "functions"))

    async def function(self, name: str) -> Function:
        """Find a function by name, `NAME@ACCOUNT`, id or id prefix.

        A bare name never finds another account's function, and nor does an id prefix of under 8 characters, which could
        be a name such as `face`. Otherwise, any account could get the calls for a name by making a function public.
        """
        if is_uuid(name):
            return find_one(
                _group_by_function(await self._nvcf_request("GET", f"functions/{name}/versions")), name, "function"
            )
        functions = await self.functions()
        if "@" in name:
            name, _, owner = name.partition("@")
            owned = [item for item in functions if item.latest.raw.get("ncaId") == owner]
            return find_one(owned, name, f"function of the account {owner}")
        shared = [item for item in functions if item.latest.shared]
        try:
            return find_one([item for item in functions if not item.latest.shared], name, "function")
        except NotFound:
            if owners := sorted({item.latest.raw["ncaId"] for item in shared if item.name == name}):
                choices = " or ".join(f"{name}@{owner}" for owner in owners[:10])
                raise NotFound(
                    f"Your account has no function named {name}. For a shared one, write {choices}."
                ) from None
            if len(name) < _MIN_SHARED_PREFIX_LENGTH or not any(it.id.startswith(name.lower()) for it in shared):
                raise
        return find_one(shared, name, "function")

    async def summary(self, function: Function | str) -> Summary:
        """Return whether a function would serve a call, each version's share of the calls, and any cause."""
        response = await self._nvcf_request("GET", f"summaries/functions/{await self._function_id(function)}")
        return Summary.of(response["summary"])

    async def summaries(self) -> list[Summary]:
        """Return the summary of each of the account's own functions and those shared with it, sorted by name."""
        return [Summary.of(item) for item in (await self._nvcf_request("GET", "summaries/functions"))["summaries"]]

    async def register(self, definition: Json, *, version_of: Function | str | None = None) -> Version:
        """Create a function or, if `version_of` names an existing function, a new version of that function.

        `definition` is the API's JSON request body.
        """
        path = f"functions/{await self._function_id(version_of)}/versions" if version_of else "functions"
        return Version.of((await self._nvcf_request("POST", path, json=definition))["function"])

    async def describe(self, version: Version) -> Version:
        """Fetch a version's current state, including its instances and the names of its secrets."""
        return Version.of((await self._nvcf_request("GET", version_path(version)))["function"])

    async def update(self, version: Version, changes: Json) -> Version:
        """Change a version's `tags`, `annotations`, `rateLimit` or LLM settings.

        `changes` is the API's JSON request body.
        """
        return Version.of((await self._nvcf_request("PUT", version_path(version), json=changes))["function"])

    async def delete(self, version: Version) -> None:
        """Delete a version and its deployment. Deleting the last version deletes the function."""
        await self._nvcf_request("DELETE", version_path(version))

    async def deployment(self, version: Version) -> Deployment:
        """Return a version's deployment. Raises `NotFound` if the version is not deployed."""
        return Deployment.of((await self._nvcf_request("GET", f"deployments/{version_path(version)}"))["deployment"])

    async def deployments(self) -> list[Deployment]:
        """List the account's deployments, except those that are being undeployed gracefully."""
        return [Deployment.of(item) for item in (await self._nvcf_request("GET", "deployments"))["deployments"]]

    async def scale(self, deployment: Deployment, specification: Specification, changes: Json) -> None:
        """Change one GPU specification (an instance type with its scaling settings) of a deployment.

        `changes` may hold `minInstances`, `maxInstances`, `scaleToZeroAfter`, or any other field that the API accepts
        in a PATCH of a GPU specification.
        """
        path = f"deployments/{path_segment(deployment.id)}/gpu-specifications/{path_segment(specification.id)}"
        await self._nvcf_request("PATCH", path, json=changes)

    async def undeploy(self, version: Version, *, graceful: bool = True) -> None:
        """Undeploy a version, without waiting for its instances to stop.

        Running calls may finish within the deployment's `drainTimeout`. Queued calls are served first if `graceful` is
        true, and fail otherwise.
        """
        await self._nvcf_request("DELETE", f"deployments/{version_path(version)}", params={"graceful": graceful})

    async def traffic(self, function: Function | str) -> Traffic:
        """Return a function's traffic split (each version's share of its calls), and the split before it."""
        return Traffic.of(await self._nvcf_request("GET", await self._traffic_path(function)))

    async def split_traffic(self, function: Function | str, weights: Mapping[str, int]) -> None:
        """Set each version's share of a function's calls.

        `weights` maps version ids to percentages that sum to 100. An empty mapping removes these shares, so that any
        deployed version can receive calls.
        """
        path = await self._traffic_path(function)
        await (
            self._nvcf_request("PUT", path, json={"weights": dict(weights)})
            if weights
            else self._nvcf_request("DELETE", path)
        )

    async def roll_back_traffic(self, function: Function | str) -> None:
        """Restore a function's previous traffic split (each version's share of its calls).

        The current and the previous split change places, so a second call undoes the first.
        """
        await self._nvcf_request("POST", f"{await self._traffic_path(function)}/rollback")

    async def stats(self, function: Function | str, *, seconds: int = 300) -> list[Stats]:
        """Return each version's call count, error count and latency over the last `seconds`."""
        response = await self._nvcf_request(
            "GET", f"stats/functions/{await self._function_id(function)}", params={"seconds": seconds}
        )
        return [Stats.of(item) for item in response["versions"]]

    async def _traffic_path(self, function: Function | str) -> str:
        return f"traffic/functions/{await self._function_id(function)}"

    async def _function_id(self, function: Function | str) -> str:
        if isinstance(function, Function):
            return function.id
        return function if is_uuid(function) else (await self.function(function)).id

    async def _nvcf_request(self, method: str, path: str, **options: Any) -> Any:
        return await self._session.request_json(method, f"{self._session.account_root('/v2/nvcf')}/{path}", **options)


def _group_by_function(response: Json) -> list[Function]:
    versions: dict[str, list[Version]] = defaultdict(list)
    for version in sorted(map(Version.of, response["functions"]), key=lambda item: item.created_at):
        versions[version.function_id].append(version)
    return sorted(
        (Function(id, function_versions) for id, function_versions in versions.items()),
        key=lambda item: (item.name, item.id),
    )
