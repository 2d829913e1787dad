"""Registers web apps as functions, and installs the stock frameworks that the real ones need."""

import shlex
import sys
from pathlib import Path

import httpx2 as httpx

from fnplane_contracts.bundles import sha256_of
from tests.support.plane import PROBE
from tests.support.servers.programs import install_once, run_installer

_PACKAGES = ("fastapi==0.170.9", "uvicorn==0.58.0", "websockets==17.4", "gradio==6.34.0", "mcp==2.4.1")
NO_TELEMETRY = {"GRADIO_ANALYTICS_ENABLED": "False", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}
STOCK_APPS = Path(__file__).with_name("stock_apps")


def web_apps_python():
    """Return the interpreter of a cached environment with FastAPI, Gradio and the MCP SDK."""

    def install(home):
        run_installer(home, sys.executable, "-m", "uv", "venv", "--python", sys.executable, "env")
        run_installer(
            home, sys.executable, "-m", "uv", "pip", "install", "--compile-bytecode", "--python", "env", *_PACKAGES
        )

    return install_once(f"web-apps-{sha256_of(repr(_PACKAGES).encode())[:12]}", install) / "env/bin/python"


def web_probe(plane, **fields):
    """Register a function that runs `probes/web_probe.py`."""
    return plane.probe(containerArgs=shlex.join([sys.executable, "-S", str(PROBE.with_name("web_probe.py"))]), **fields)


def own_host(function):
    """Return the host and port at which a function has all paths to itself."""
    return f"{function.id}.invocation.localhost:{httpx.URL(function.plane.url).port}"


def send(client, url, method="GET", headers=(), **options):
    """Send a request for an absolute URL to the client's own server, so that no name needs to be resolved."""
    url = httpx.URL(url)
    assert url.port == client.base_url.port, url
    headers = httpx.Headers(headers)
    headers["host"] = url.netloc.decode()
    return client.request(method, url.raw_path.decode(), headers=headers, **options)


def seen_headers(response):
    """Return the headers that a probe received, after checking that none came twice."""
    assert response.is_success, response.text
    pairs = response.json()["headers"]
    assert len(dict(pairs)) == len(pairs), pairs
    return dict(pairs)
