"""Deploys the demo function and calls it, through the public API as any client would."""

import asyncio
import json
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

import httpx2 as httpx
from starlette.types import ASGIApp

_TAG = "fnplane-demo"
_REQUEST = {"name": "world"}
_DEFINITION = {
    "name": "demo",
    "description": "Made by fnplane up --demo",
    "tags": [_TAG],
    "inferenceUrl": "/greet",
    "healthUri": "/health",
    "containerImage": f"process://{Path(__file__).resolve().parent}",
    "containerArgs": shlex.join([sys.executable, "-I", "greeter.py"]),
}
_SPECIFICATION = {
    "gpu": "CPU",
    "instanceType": "NCP.CPU_1x",
    "minInstances": 1,
    "maxInstances": 2,
    "maxRequestConcurrency": 8,
    "startupTimeout": "PT1M",
}


class DemoFailed(Exception):
    """The demo function could not be deployed or called."""


async def run_demo(gateway: ASGIApp, admin_token: str, url: str, token_command: str) -> None:
    """Deploy and call the demo function, and print how the user can call it.

    A failure is only printed, because the platform should keep running without its demo.
    """
    headers = {"authorization": f"Bearer {admin_token}"}
    async with httpx.AsyncClient(transport=httpx.ASGITransport(gateway), base_url=url, headers=headers) as http:
        try:
            function = await _register(http)
            await _deploy(http, function)
            response = await _request_json(
                http, "POST", "/greet", json=_REQUEST, headers={"function-id": function["id"]}
            )
        except DemoFailed as error:
            print(f"The demo failed: {error}", file=sys.stderr, flush=True)
            return
    body = shlex.quote(json.dumps(_REQUEST))
    print(
        f"""
The demo function is deployed. It answered {json.dumps(response)}
To call it yourself:

  {_fnplane_command()} invoke demo {body}

Or with curl:

  export NVCF_TOKEN=$({token_command} | python3 -c "import sys,json; print(json.load(sys.stdin)['value'])")
  curl -s {url}/greet -H "function-id: {function["id"]}" -H "Authorization: Bearer $NVCF_TOKEN" -d {body}
""",
        flush=True,
    )


def _fnplane_command() -> str:
    """Return the command that the user should type in a shell to run `fnplane`.

    That is just `fnplane` if the program is on the PATH. Otherwise, as after `make up`, it is the program's full path.
    """
    return "fnplane" if shutil.which("fnplane") else shlex.quote(str(Path(sys.executable).with_name("fnplane")))


async def _register(http: httpx.AsyncClient) -> dict[str, Any]:
    """Return the demo function's version, registering it if needed.

    A version from an earlier run of the demo is normally reused. But its definition contains the path at which fnplane
    is installed. If that path has changed, a new version replaces the old one.
    """
    listed = (await _request_json(http, "GET", "/v2/nvcf/functions"))["functions"]
    earlier: list[dict[str, Any]] = [function for function in listed if _TAG in function.get("tags", ())]
    for function in earlier:
        if all(function.get(field) == _DEFINITION[field] for field in ("containerImage", "containerArgs")):
            return function
    path = f"/v2/nvcf/functions/{earlier[0]['id']}/versions" if earlier else "/v2/nvcf/functions"
    registered: dict[str, Any] = (await _request_json(http, "POST", path, json=_DEFINITION))["function"]
    for function in earlier:
        await _request_json(http, "DELETE", f"/v2/nvcf/{_version_path(function)}")
    return registered


async def _deploy(http: httpx.AsyncClient, function: dict[str, Any]) -> None:
    path = f"/v2/nvcf/deployments/{_version_path(function)}"
    if function["status"] == "ERROR":
        await _request_json(http, "DELETE", path)
    if function["status"] in ("ERROR", "INACTIVE"):
        await _request_json(http, "POST", path, json={"deploymentSpecifications": [_SPECIFICATION]})
    while (deployment := (await _request_json(http, "GET", path))["deployment"])["functionStatus"] != "ACTIVE":
        if deployment["functionStatus"] == "ERROR":
            raise DemoFailed(deployment["healthInfo"][0]["error"])
        await asyncio.sleep(0.05)


def _version_path(function: dict[str, Any]) -> str:
    return f"functions/{function['id']}/versions/{function['versionId']}"


async def _request_json(http: httpx.AsyncClient, method: str, path: str, **options: Any) -> Any:
    response = await http.request(method, path, **options)
    if not response.is_success:
        raise DemoFailed(f"{method} {path} answered {response.status_code}: {response.text}")
    return response.json() if response.content else None
