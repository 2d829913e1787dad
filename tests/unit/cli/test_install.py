"""Tests that the package installer which `make up` runs obeys pip's and uv's settings.

The tests install from a package index on loopback, which has its own certificate authority.
"""

import io
import os
import shlex
import shutil
import ssl
import subprocess
import sys
import sysconfig
import venv
import zipfile
from base64 import b64encode
from pathlib import Path

import pip
import pytest

from tests.support.servers.certificates import make_certificates
from tests.support.servers.file_server import FileServer

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
DEAD_INDEX = "https://127.0.0.1:1/simple"


def wheel(name, files):
    info = f"{name}-1.0.dist-info"
    files = files | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in (*files, f"{info}/RECORD"))
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for path, text in files.items():
            entry = zipfile.ZipInfo(path)
            entry.external_attr = 0o100755 << 16
            archive.writestr(entry, text)
    return content.getvalue()


# The index's uv is a script that runs the real one, which saves packing a large program for each test.
RUN_REAL_UV = f'#!/bin/sh\nexec {shlex.quote(str(Path(sys.executable).with_name("uv")))} "$@"\n'
WHEELS = {
    "uv-1.0-py3-none-any.whl": wheel("uv", {"uv-1.0.data/scripts/uv": RUN_REAL_UV}),
    "sample-1.0-py3-none-any.whl": wheel("sample", {"sample.py": ""}),
}


def index_server(certificates=None):
    pages = {f"simple/{file.partition('-')[0]}/": f'<a href="/{file}">{file}</a>'.encode() for file in WHEELS}
    server = FileServer(WHEELS | pages | {"empty/uv/": b"", "empty/sample/": b""}, certificates)
    server.extra_headers["content-type"] = "text/html"
    return server


class Checkout:
    """A temporary copy of the install script, `scripts/run_uv.py`, with an empty virtual environment.

    The script runs as it would on a machine with no pip or uv configuration.
    """

    def __init__(self, directory):
        self.directory = directory
        (directory / "scripts").mkdir()
        shutil.copy(ROOT / "scripts/run_uv.py", directory / "scripts")
        (directory / "requirements.txt").write_text("uv==1.0\n")
        venv.create(directory / ".venv", symlinks=True)
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": directory / ".venv"}))
        (self.packages / "pip").symlink_to(Path(pip.__file__).parent)
        self.write("pip.conf", "")

    def write(self, name, text):
        (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
        (self.directory / name).write_text(text)

    def install(self, **variables):
        """Install the test package `sample` with `scripts/run_uv.py`, and return the finished process.

        To keep the test off the network, HTTPS requests to any host but 127.0.0.1 go to a proxy that does not exist.
        Keyword arguments set environment variables, and can override that proxy.
        """
        machine = {"PATH": os.defpath, "HOME": self.directory, "XDG_CONFIG_DIRS": self.directory / "etc"}
        machine |= {"PIP_CONFIG_FILE": self.directory / "pip.conf", "PIP_RETRIES": 0, "UV_HTTP_RETRIES": 0}
        machine |= {"HTTPS_PROXY": "http://127.0.0.1:1", "NO_PROXY": "127.0.0.1"}
        self.write("etc/uv/uv.toml", "")
        return subprocess.run(
            [self.directory / ".venv/bin/python", "scripts/run_uv.py", "pip", "install", "sample"],
            cwd=self.directory,
            env={name: str(value) for name, value in (machine | variables).items()},
            capture_output=True,
            text=True,
        )

    def installs(self, **variables):
        result = self.install(**variables)
        assert result.returncode == 0, result.stderr
        assert (self.packages / "sample-1.0.dist-info/INSTALLER").read_text().strip() == "uv"


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


@pytest.fixture
def certificates(tmp_path):
    return make_certificates(tmp_path / "tls")


@pytest.fixture
def index(certificates):
    with index_server(certificates) as server:
        yield server


def test_pips_file_gives_the_index_and_its_authority(checkout, index, certificates, tmp_path):
    checkout.write(
        "pip.conf",
        f"[global]\nindex-url = {DEAD_INDEX}\ncert = {certificates.ca_file}\n[install]\nindex-url = {index.url}/simple",
    )
    checkout.installs(SSL_CERT_FILE=make_certificates(tmp_path / "system").ca_file)


def test_pips_variables_give_extra_indexes_and_a_client_certificate(checkout, index, certificates, tmp_path):
    client = make_certificates(tmp_path / "client")
    index.socket.context.verify_mode = ssl.CERT_REQUIRED
    index.socket.context.load_verify_locations(client.ca_file)
    checkout.write("client.pem", client.cert_file.read_text() + client.key_file.read_text())
    checkout.write("pip.conf", f"[install]\nindex-url = {DEAD_INDEX}")
    checkout.installs(
        PIP_INDEX_URL=f"{index.url}/simple",
        PIP_EXTRA_INDEX_URL=f"{index.url}/empty",
        PIP_CERT=certificates.ca_file,
        PIP_CLIENT_CERT="~/client.pem",
    )


def test_an_unknown_authority_is_refused_unless_pip_trusts_the_host(checkout, index):
    checkout.installs(
        PIP_INDEX_URL=f"{index.url}/empty", PIP_EXTRA_INDEX_URL=f"{index.url}/simple", PIP_TRUSTED_HOST=index.host
    )
    shutil.rmtree(checkout.packages / "sample-1.0.dist-info")
    result = checkout.install(PIP_INDEX_URL=f"{index.url}/simple", UV_NO_CACHE=1)
    assert (result.returncode != 0, "certificate" in result.stderr) == (True, True), result.stderr


def test_pips_directory_of_wheels_needs_no_index(checkout, tmp_path):
    for name, content in WHEELS.items():
        (tmp_path / name).write_bytes(content)
    checkout.installs(PIP_NO_INDEX=1, PIP_INDEX_URL=DEAD_INDEX, PIP_FIND_LINKS=f"{tmp_path}/missing {tmp_path}")


def test_pips_proxy_carries_the_requests(checkout):
    with index_server() as proxy:  # It ignores the host in a request's URL, and so can act as the proxy.
        checkout.installs(PIP_INDEX_URL="http://localhost:1/simple", PIP_PROXY=proxy.url)


def test_uvs_variables_override_pips_settings(checkout, index, certificates):
    index.admits = lambda headers: headers["authorization"] == f"Basic {b64encode(b'ada:p@ss').decode()}"
    checkout.installs(
        PIP_INDEX_URL=DEAD_INDEX,
        PIP_NO_INDEX=1,
        UV_DEFAULT_INDEX=f"our-index={index.url}/simple",
        UV_INDEX_OUR_INDEX_USERNAME="ada",
        UV_INDEX_OUR_INDEX_PASSWORD="p@ss",
        SSL_CERT_FILE=certificates.ca_file,
    )


def test_uvs_file_overrides_pips_settings(checkout, index, certificates):
    checkout.write(".config/uv/uv.toml", f'[[index]]\nurl = "{index.url}/simple"\ndefault = true')
    checkout.installs(PIP_INDEX_URL=DEAD_INDEX, PIP_CERT=certificates.ca_file)
