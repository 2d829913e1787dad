"""The client's methods for functions, versions, deployments and traffic splits."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from fnplane.client.link import Link, segment
from fnplane.client.models import Deployment, Function, Json, Specification, Stats, Traffic, Version
from fnplane.client.names import is_id, one_of


def ids_of(version: Version) -> str:
    return f"functions/{segment(version.function_id)}/versions/{segment(version.id)}"


class Functions:
    """The methods that manage functions. A `function` argument is a `Function`, a name or an id."""

    _link: Link

    async def functions(self) -> list[Function]:
        """List the account's own functions and those shared with it, sorted by name."""
        return _grouped(await self._ask("GET", "functions"))

    async def function(self, name: str) -> Function:
        """Find a function by name, id or id prefix.

        The account's own function takes precedence over a shared function of the same name.
        """
        if is_id(name):
            return one_of(_grouped(await self._ask("GET", f"functions/{name}/versions")), name, "function")
        functions = await self.functions()
        own = [it for it in functions if it.name == name and not it.latest.shared]
        return one_of(own or functions, name, "function")

    async def register(self, definition: Json, *, version_of: Function | str | None = None) -> Version:
        """Create a function, or a new version of `version_of`. `definition` is the API's JSON."""
        path = f"functions/{await self._id_of(version_of)}/versions" if version_of else "functions"
        return Version.of((await self._ask("POST", path, json=definition))["function"])

    async def describe(self, version: Version) -> Version:
        """Fetch a version's current state, including its instances and the names of its secrets."""
        return Version.of((await self._ask("GET", ids_of(version)))["function"])

    async def update(self, version: Version, changes: Json) -> Version:
        """Change a version's `tags`, `rateLimit` or LLM settings. `changes` is the API's JSON."""
        return Version.of((await self._ask("PUT", ids_of(version), json=changes))["function"])

    async def delete(self, version: Version) -> None:
        """Delete a version and its deployment. Deleting the last version deletes the function."""
        await self._ask("DELETE", ids_of(version))

    async def deploy(self, version: Version, *specifications: Json) -> Deployment:
        """Deploy a version, without waiting for its instances.

        Each specification is one item of the API's `deploymentSpecifications`.
        """
        body = {"deploymentSpecifications": specifications}
        return Deployment.of((await self._ask("POST", f"deployments/{ids_of(version)}", json=body))["deployment"])

    async def deployment(self, version: Version) -> Deployment:
        """Return a version's deployment. Raises `NotFound` if the version is not deployed."""
        return Deployment.of((await self._ask("GET", f"deployments/{ids_of(version)}"))["deployment"])

    async def deployments(self) -> list[Deployment]:
        """List the account's deployments."""
        return [Deployment.of(it) for it in (await self._ask("GET", "deployments"))["deployments"]]

    async def scale(self, deployment: Deployment, specification: Specification, changes: Json) -> None:
        """Change one specification of a deployment.

        `changes` may hold `minInstances`, `maxInstances`, `scaleToZeroAfter` or any other field of the API's PATCH.
        """
        path = f"deployments/{segment(deployment.id)}/gpu-specifications/{segment(specification.id)}"
        await self._ask("PATCH", path, json=changes)

    async def undeploy(self, version: Version, *, graceful: bool = True) -> None:
        """Undeploy a version. Running calls always finish, but queued calls fail unless `graceful` is true."""
        await self._ask("DELETE", f"deployments/{ids_of(version)}", params={"graceful": graceful})

    async def traffic(self, function: Function | str) -> Traffic:
        """Return a function's current and previous traffic split."""
        return Traffic.of(await self._ask("GET", await self._traffic_of(function)))

    async def split_traffic(self, function: Function | str, weights: Mapping[str, int]) -> None:
        """Set each version's share of a function's calls.

        `weights` maps version ids to percentages that sum to 100. An empty mapping removes the split.
        """
        path = await self._traffic_of(function)
        await (self._ask("PUT", path, json={"weights": dict(weights)}) if weights else self._ask("DELETE", path))

    async def roll_back_traffic(self, function: Function | str) -> None:
        """Restore a function's previous traffic split."""
        await self._ask("POST", f"{await self._traffic_of(function)}/rollback")

    async def stats(self, function: Function | str, *, seconds: int = 300) -> list[Stats]:
        """Return each version's call count, error count and latency over the last `seconds`."""
        found = await self._ask("GET", f"stats/functions/{await self._id_of(function)}", params={"seconds": seconds})
        return [Stats.of(it) for it in found["versions"]]

    async def _traffic_of(self, function: Function | str) -> str:
        return f"traffic/functions/{await self._id_of(function)}"

    async def _id_of(self, function: Function | str) -> str:
        if isinstance(function, Function):
            return function.id
        return function if is_id(function) else (await self.function(function)).id

    async def _ask(self, method: str, path: str, **options: Any) -> Any:
        return await self._link.ask(method, f"{self._link.within('/v2/nvcf')}/{path}", **options)


def _grouped(listed: Json) -> list[Function]:
    versions: dict[str, list[Version]] = defaultdict(list)
    for version in sorted(map(Version.of, listed["functions"]), key=lambda it: it.created_at):
        versions[version.function_id].append(version)
    return sorted((Function(id, its) for id, its in versions.items()), key=lambda it: (it.name, it.id))
