"""Tests of the agent's model downloads and cache, against servers on loopback."""

import asyncio
import base64
import gzip
import hashlib
import io
import os
import ssl
import tarfile
import zipfile
from datetime import UTC, datetime, timedelta

import httpx2 as httpx
import pytest

from fnplane_agent.artifacts import remote, signing
from fnplane_agent.artifacts.cache import ArtifactCache, cache_keys, mount_paths
from fnplane_agent.instances.base import StartFailed
from fnplane_agent.instances.secrets import RegistryLogin
from fnplane_contracts.artifacts import Artifact, ArtifactKind, check_artifacts, parse_artifact_uri
from fnplane_core.clock import utc_now
from fnplane_core.net import egress_http
from fnplane_core.net.egress import EgressGuard
from tests.support.builders import workload_spec
from tests.support.live_files import matching
from tests.support.servers.certificates import make_certificates
from tests.support.servers.file_server import FileServer
from tests.support.waiting import eventually

BIG = os.urandom(200_000)
TREE = {"config.json": b"{}", "onnx/a b+é.bin": BIG, "empty": b"", "README.md": b"words"}
FILES = {"big.bin": BIG} | {f"{top}/{name}": it for top in ("acme/tiny", "bucket/m") for name, it in TREE.items()}


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture
def origin(certificates, monkeypatch):
    monkeypatch.setattr(egress_http, "_ssl_context", lambda _: ssl.create_default_context(cafile=certificates.ca_file))
    monkeypatch.setattr(remote, "backoff", lambda *_, **__: 0)
    with FileServer(FILES | {"bucket/m-other/stray": b"", "bucket/m/onnx/": b""}, certificates) as origin:
        yield origin


def launch(uri, account="team"):
    artifacts = [Artifact(kind=ArtifactKind.MODEL, name="m", uri=uri)]
    return workload_spec().launch.changed(account=account, image="i", artifacts=artifacts)


@pytest.fixture
def fetch(origin, tmp_path):
    async def fetch(uri, *credentials, account="team", limit=1 << 30, also=()):
        async def get_credentials(_):
            return [RegistryLogin(*it.split(":")) for it in credentials]

        wanted = launch(uri.format(origin.url), account)
        await ArtifactCache(tmp_path).fill(
            wanted, get_credentials, EgressGuard((origin.host, *also)), limit, lambda _: None
        )
        (files,) = (tmp_path / it for it in mount_paths(wanted).values())
        return {str(it.relative_to(files)): it.read_bytes() for it in files.rglob("*") if it.is_file()}

    return fetch


@pytest.mark.parametrize(
    ("uri", "url", "registry"),
    [
        ("hf://a/b@refs/pr/1", "https://huggingface.co", "huggingface.co"),
        ("hf://datasets/a/b#endpoint=https://Hub.example:443/", "https://Hub.example:443", "hub.example"),
        ("s3://weights/a#region=eu-west-1", "https://weights.s3.eu-west-1.amazonaws.com", "s3.amazonaws.com"),
        ("s3://a.b.c", "https://s3.us-east-1.amazonaws.com/a.b.c", "s3.amazonaws.com"),
        ("s3://weights/a/#endpoint=http://store:9000", "http://store:9000/weights", "store:9000"),
        ("https://a.example/b.zip?c=d#unpack=true", "https://a.example/b.zip?c=d", "a.example"),
    ],
)
def test_a_uri_names_a_server_and_whose_credentials_it_takes(uri, url, registry):
    assert (parse_artifact_uri(uri).url, parse_artifact_uri(uri).registry) == (url, registry)


def test_invalid_artifact_list_is_refused():
    for uri, message in {
        "http://a.example/b": "must begin",
        "https://me:pass@a.example/b": "no user name or password",
        "https://a.example:99999/b": "malformed",
        "https://a.example/b/": "one file",
        "https://api.ngc.nvidia.com/v2/org/a/models/b/1/files": "NGC",
        "https://a.example/b#sha256=abc": "64 hexadecimal",
        "https://a.example/b.rar#unpack=true": "unpacked only",
        "hf://llama": "owner/repository",
        "hf://a/b#revision=1": "only these options",
        "hf://a/b#endpoint=http://hub.example": "https://host",
        "s3://bucket/a?endpoint=b": "after a #",
    }.items():
        with pytest.raises(ValueError, match=message):
            check_artifacts(launch(uri).artifacts)
    for names in (["a", "a"], ["a/b", "a"], [".."], ["/a"], ["a/"], ["a\n"]):
        with pytest.raises(ValueError, match=r"overlap|plain relative"):
            check_artifacts([Artifact(kind=ArtifactKind.MODEL, name=name, uri="hf://a/b") for name in names])


@pytest.mark.parametrize(
    ("uri", "names"),
    [
        ("hf://acme/tiny#endpoint={}", TREE),
        ("hf://acme/tiny#endpoint={}&include=*.json,*.md&exclude=READ*", ["config.json"]),
        ("s3://bucket/m#endpoint={}", TREE),
        ("s3://bucket/m/README.md#endpoint={}", ["README.md"]),
    ],
)
async def test_every_listed_file_arrives_once(origin, fetch, uri, names):
    first, second = await asyncio.gather(fetch(uri), fetch(uri))
    assert first == second == {name: TREE[name] for name in names}
    assert [len(origin.downloads(name)) for name in names] == [1] * len(names)


async def test_interrupted_download_resumes(origin, fetch):
    origin.cut_after = 25_000
    assert await fetch(f"{{}}/big.bin#sha256={hashlib.sha256(BIG).hexdigest()}") == {"big.bin": BIG}
    assert [it.headers.get("range") for it in origin.asked[:3]] == [None, "bytes=24999-", "bytes=49998-"]


@pytest.mark.parametrize("later", [BIG, BIG[::-1]], ids=["same", "changed"])
async def test_half_a_download_is_never_offered_and_is_resumed_if_still_current(origin, fetch, tmp_path, later):
    origin.stall_after = 100_000
    fetching = asyncio.create_task(fetch("{}/big.bin"))
    await eventually(lambda: any(it.stat().st_size > 50_000 for it in matching(tmp_path, "**/*.part")))
    await ArtifactCache(tmp_path).evict(set(), utc_now() + timedelta(days=1))
    fetching.cancel()
    await asyncio.wait([fetching])
    assert not list(tmp_path.glob("entries/*/files"))
    origin.stall_after, origin.files["big.bin"] = None, later
    assert await fetch("{}/big.bin") == {"big.bin": later}
    assert origin.asked[1].headers["range"] > "bytes=0-"


@pytest.mark.parametrize(
    ("uri", "path", "sent", "message"),
    [
        ("hf://acme/tiny#endpoint={}", "acme/tiny/config.json", b"[]", "git digest of config.json"),
        ("hf://acme/tiny#endpoint={}", "acme/tiny/onnx/a b+é.bin", BIG[::-1], "sha256 digest"),
        ("hf://acme/tiny#endpoint={}", "acme/tiny/config.json", b"{", "should have 2"),
        ("hf://acme/tiny#endpoint={}", "acme/tiny/config.json", BIG, "longer than the 2 bytes"),
        ("s3://bucket/m/#endpoint={}", "bucket/m/config.json", b"[]", "md5 digest"),
        (f"{{}}/big.bin#sha256={hashlib.sha256(BIG).hexdigest()}", "big.bin", b"x", "sha256 digest"),
    ],
    ids=range(6),
)
async def test_file_with_the_wrong_digest_or_size_is_refused_and_not_cached(origin, fetch, uri, path, sent, message):
    origin.served_instead = {path: sent}
    with pytest.raises(StartFailed, match=message):
        await fetch(uri)
    origin.served_instead = {}
    assert origin.files[path] in (await fetch(uri)).values()


async def test_size_limits_and_digest_headers_are_enforced(origin, fetch):
    for uri in ("{}/big.bin", "hf://acme/tiny#endpoint={}"):
        with pytest.raises(StartFailed, match="limit of 1000 bytes"):
            await fetch(uri, limit=1000)
    origin.extra_headers = {"content-length": 1 << 59}
    with pytest.raises(StartFailed, match="the disk has room for"):
        await fetch("{}/big.bin", limit=1 << 60)
    origin.extra_headers = {"repr-digest": f"sha-256=:{base64.b64encode(bytes(32)).decode()}:"}
    with pytest.raises(StartFailed, match="sha256 digest"):
        await fetch("{}/big.bin")


@pytest.mark.parametrize("name", ["../out", "/etc/out", "a/../../out", "a\nb"])
async def test_a_listed_name_cannot_leave_its_directory(origin, fetch, name):
    origin.files[f"acme/tiny/{name}"] = b"x"
    with pytest.raises(StartFailed, match="not a plain relative path"):
        await fetch("hf://acme/tiny#endpoint={}")


async def test_accounts_do_not_share_cache_entries(origin, fetch):
    origin.admits = lambda headers: headers.get("authorization") == "Basic bWU6cmlnaHQ="
    assert await fetch("{}/big.bin", "me:wrong", "me:right")
    with pytest.raises(StartFailed, match="401, and the account has no credential"):
        await fetch("{}/big.bin", account="other")


async def test_a_redirect_is_guarded_and_takes_no_credential_to_another_host(origin, fetch, certificates):
    with FileServer(FILES, certificates) as other, FileServer(FILES) as plain:
        origin.redirects = {"a": "/b", "b": f"{other.url}/big.bin?signature=s3cret", "c": f"{plain.url}/c", "d": "/d"}
        for uri, message in {"{}/a": "FNPLANE_ALLOWED_HOSTS", "{}/c": "not HTTPS", "{}/d": "more than 10"}.items():
            with pytest.raises(StartFailed, match=message) as failure:
                await fetch(uri, "me:word", also=[plain.host])
            assert "s3cret" not in str(failure.value)
        assert not other.asked + plain.asked
        assert await fetch("{}/a", "me:word", also=[other.host]) == {"a": BIG}
        assert all("authorization" in it.headers for it in origin.asked)
        assert ["authorization" in it.headers for it in other.asked] == [False]


async def test_only_what_has_long_been_unused_is_evicted(origin, fetch, tmp_path):
    cache, uri = ArtifactCache(tmp_path), f"{origin.url}/big.bin"
    await fetch(uri)
    (entry,) = tmp_path.glob("entries/*")
    os.utime(entry, (0, 0))
    for in_use in (cache_keys([launch(uri)]), set()):
        await cache.evict(in_use, utc_now() - timedelta(hours=1))
        assert (entry / "files/big.bin").exists()
    await cache.evict(set(), utc_now() + timedelta(seconds=1))
    assert not entry.exists()


def tarred(name, content=b"x", **attributes):
    packed, member = io.BytesIO(), tarfile.TarInfo(name)
    for attribute, value in {"size": len(content), **attributes}.items():
        setattr(member, attribute, value)
    with tarfile.open(fileobj=packed, mode="w") as archive:
        archive.addfile(member, io.BytesIO(content))
    return gzip.compress(packed.getvalue(), 1)


def zipped(name, content=b"x", method=zipfile.ZIP_DEFLATED):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", method) as archive:
        archive.writestr(name, content)
    return packed.getvalue()


async def test_an_archive_gives_only_plain_files_of_a_bounded_size(origin, fetch, tmp_path):
    for name, archive, message in [
        ("a.tgz", tarred("../out"), "plain relative"),
        ("a.tgz", tarred("link", b"", type=tarfile.SYMTYPE, linkname="/etc"), "link or a device"),
        ("a.tgz", tarred("zeros", bytes(4 << 20)), "expands to more than"),
        ("a.tgz", tarred("a", pax_headers={"comment": "x" * (2 << 20)}), "headers that are too long"),
        ("a.tgz", tarred("a", BIG)[:-4], "damaged"),
        ("a.zip", zipped("/out"), "plain relative"),
        ("a.zip", zipped("zeros", bytes(4 << 20)), "expands to more than"),
        ("a.zip", zipped("a", method=zipfile.ZIP_BZIP2), "other than deflate"),
        ("a.zip", b"text", "damaged"),
    ]:
        origin.files[name] = archive
        with pytest.raises(StartFailed, match=message):
            await fetch(f"{{}}/{name}#unpack=true", limit=3 << 20)
        assert not list(tmp_path.glob("entries/*/*"))
    origin.files |= {"a.tgz": tarred("./a/b", BIG * 10), "a.zip": zipped("a/b", BIG * 10)}
    for name in ("a.tgz", "a.zip"):
        assert await fetch(f"{{}}/{name}#unpack=true") == {"a/b": BIG * 10}


def test_requests_are_signed_as_in_the_examples_that_aws_publishes():
    for target, headers, signature in [
        ("test.txt", {"range": "bytes=0-9"}, "f0e8bdb87c964420e857bd35b5d6ed310bd44f0170aba48dd91039c6036bdb41"),
        ("?max-keys=2&prefix=J", {}, "34b48302e7b5fa45bde8084f4b7868a86f0a534bc59db6670ed5711ef69dc6f7"),
    ]:
        request = httpx.Request("GET", f"https://examplebucket.s3.amazonaws.com/{target}", headers=headers)
        secret, then = "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY", datetime(2013, 5, 24, tzinfo=UTC)
        signing.sign(request, "key", secret, "us-east-1", then)
        assert request.headers["authorization"].endswith(f"Signature={signature}")
