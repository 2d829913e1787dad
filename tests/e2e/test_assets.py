"""Tests of assets: files that a caller uploads once and then references in calls."""

import hashlib
import json
import os
from pathlib import Path
from uuid import uuid4

import psutil
import pytest

from tests.e2e.commands import Up
from tests.e2e.lasting import function_of
from tests.e2e.plane import bearer, ok, refused
from tests.e2e.polling import PATIENCE, pending_for_long
from tests.e2e.tenants import Tenant, share, until_answered
from tests.waiting import until

ASSETS = "/v2/nvcf/assets"
REFERENCES = "nvcf-input-asset-references"
MIB = 1 << 20


def create(plane, content=None, headers=None):
    """Create an asset, upload `content` unless it is None, and return the asset's JSON."""
    asset = ok(plane.http.post(ASSETS, json={"contentType": "text/html", "description": "a page"}, headers=headers))
    if content is not None:
        ok(plane.anonymous.put(asset["uploadUrl"], content=content))
    return asset


def link_to(plane, asset):
    return ok(plane.http.get(f"{ASSETS}/{asset['assetId']}/content-redirect"))["presignedUrl"]


def sha(content):
    return hashlib.sha256(content).hexdigest()


def test_an_asset_comes_and_goes_by_its_links_and_is_its_accounts_alone(plane):
    asset, team = create(plane), Tenant(plane)
    path, download = f"{ASSETS}/{asset['assetId']}", link_to(plane, asset)
    refused(plane.anonymous.get(download), 404, "no content")
    for content in (b"first", b"<script>"):
        ok(plane.anonymous.put(asset["uploadUrl"], content=content))
    response = plane.anonymous.get(download)
    assert (response.content, response.headers["content-type"]) == (b"<script>", "text/html")
    assert response.headers["content-disposition"] == "attachment"
    refused(plane.anonymous.put(download, content=b"x"), 403, "link")
    refused(plane.anonymous.get(asset["uploadUrl"]), 403, "link")
    refused(plane.anonymous.get(download + "x"), 403, "link")

    view = ok(plane.http.get(path))["asset"]
    assert (view["description"], view["contentType"]) == ("a page", "text/html")
    assert view in ok(plane.http.get(ASSETS))["assets"]
    assert ok(team.get(ASSETS)) == {"assets": []}
    for method, theirs in [("GET", path), ("GET", f"{path}/content-redirect"), ("DELETE", path)]:
        refused(team.send(method, theirs), 404)
    refused(plane.http.post(ASSETS, json={"contentType": "a\r\nb: c", "description": "d"}), 400, "contentType")

    ok(plane.http.delete(path), 204)
    refused(plane.http.get(path), 404)
    refused(plane.anonymous.get(download), 403, "gone")
    refused(plane.anonymous.put(asset["uploadUrl"], content=b"x"), 403, "gone")


def test_a_link_ends_with_the_key_that_made_it(plane):
    key = plane.key("invoke_function")
    asset = create(plane, b"kept", bearer(key["value"]))
    ok(plane.http.delete(f"/v1/keys/{key['id']}", headers=key["headers"]), 204)
    until(lambda: all(plane.anonymous.put(asset["uploadUrl"], content=b"kept").status_code == 403 for _ in range(4)))
    assert ok(plane.anonymous.get(link_to(plane, asset))) == b"kept"


def test_a_key_that_does_not_cover_the_account_reaches_only_the_assets_that_it_made(plane):
    team = Tenant(plane)
    others = f"{ASSETS}/{create(plane, headers=team.headers)['assetId']}"
    for resources in [(), [("function", f"{uuid4()}/*")]]:
        narrow = bearer(plane.key("invoke_function", account=team.id, owner="ci", resources=resources)["value"])
        own = create(plane, headers=narrow)["assetId"]
        assert [it["assetId"] for it in ok(team.get(ASSETS, headers=narrow))["assets"]] == [own]
        for method, path in [("GET", others), ("GET", f"{others}/content-redirect"), ("DELETE", others)]:
            refused(team.send(method, path, narrow), 404)
        others = f"{ASSETS}/{own}"
    assert len(ok(team.get(ASSETS))["assets"]) == 3
    ok(team.send("DELETE", others, narrow), 204)


def test_the_function_finds_the_callers_assets_in_a_directory_that_goes_with_the_call(plane):
    function, team = function_of(plane, "asset_probe.py").deploy(), Tenant(plane)
    share(function, team.id)
    until_answered(200, function, team.headers)
    contents = [os.urandom(3 * MIB + 1), b"", b"small"]
    files = {create(plane, content, team.headers)["assetId"]: sha(content) for content in contents}
    named = team.headers | {REFERENCES: " , ".join([*files, *files]).upper()}
    for body, sent in [(b"", None), (large := os.urandom(3 * MIB), None), (b"ab", iter([b"a", b"b"]))]:
        seen = json.loads(ok(function.pexec(headers=named, content=sent or body)))
        assert (seen["files"], seen["ids"], seen["body"]) == (files, ",".join(files), sha(body))
        until(lambda seen=seen: not Path(seen["directory"]).exists())
    envelope = {"requestHeader": {"inputAssetReferences": list(files)}, "requestBody": large.hex()}
    seen = ok(team.send("POST", f"/v2/nvcf/exec/{function.ids}", json=envelope))["response"]
    assert (seen["files"], seen["body"]) == (files, sha(f'"{large.hex()}"'.encode()))
    assert json.loads(ok(function.pexec()))["directory"] is None

    refused(function.pexec(headers={REFERENCES: next(iter(files))}), 404, "no asset")
    refused(function.pexec(headers={REFERENCES: create(plane)["assetId"]}), 404, "no content")
    refused(function.pexec(headers={REFERENCES: "../" * 12}), 400, "UUID")
    refused(function.pexec(headers={REFERENCES: ",".join(str(uuid4()) for _ in range(101))}), 400, "at most")


@pytest.mark.real
def test_assets_wait_with_a_queued_call_and_stay_until_a_held_one_ends(plane):
    function, asset = function_of(plane, "asset_probe.py").deploy(), create(plane, b"content")["assetId"]
    root = Path(json.loads(ok(function.pexec(headers={REFERENCES: asset})))["directory"]).parent
    held = pending_for_long(function, PATIENCE, {REFERENCES: asset})
    assert (root / held.headers["nvcf-reqid"] / asset).read_bytes() == b"content"
    with plane.connect() as leaving:
        leaving.sendall(function.raw_pexec(f"{REFERENCES}: {asset}", "content-length: 0"))
        function.until_queued(1)
    function.until_queued(0)
    queued = plane.threads.submit(function.pexec, headers={REFERENCES: asset})
    function.until_queued(1)
    function.touch("go")
    ok(function.poll(held))
    assert json.loads(ok(queued.result()))["files"] == {asset: sha(b"content")}
    until(lambda: not list(root.iterdir()))


@pytest.mark.real
def test_an_asset_of_the_greatest_size_is_never_held_in_memory_and_a_larger_one_is_not_kept(tmp_path):
    def zeros(extra=b""):
        yield from (bytes(MIB) for _ in range(256))
        yield extra

    with Up(tmp_path, max_asset_bytes=256 * MIB) as up:
        plane, function = up.plane, function_of(up.plane, "asset_probe.py").deploy()
        status, before = Path(f"/proc/{up.process.pid}/status"), psutil.Process(up.process.pid).memory_info().rss
        asset = create(plane, zeros())
        refused(plane.anonymous.put(asset["uploadUrl"], content=zeros(b"x")), 413, "FNPLANE_MAX_ASSET_BYTES")
        assert [blob.stat().st_size for blob in (up.data_dir / "blobs/assets").iterdir()] == [256 * MIB]
        response = function.pexec(PATIENCE, headers={REFERENCES: asset["assetId"]})
        while response.status_code == 202:
            response = function.poll(response)
        assert json.loads(ok(response))["files"] == {asset["assetId"]: sha(bytes(256 * MIB))}
        peak_kib = int(status.read_text().partition("VmHWM:")[2].split()[0])
        assert peak_kib * 1024 - before < 64 * MIB
        ok(plane.http.delete(f"{ASSETS}/{asset['assetId']}"), 204)
        assert not list((up.data_dir / "blobs/assets").iterdir())
        up.stop()


@pytest.mark.real
def test_links_expire_and_so_do_assets(tmp_path):
    with Up(tmp_path, asset_link_seconds=1, asset_seconds=4) as up:
        plane, asset = up.plane, create(up.plane)
        until(lambda: plane.anonymous.put(asset["uploadUrl"], content=b"x").status_code == 403)
        until(lambda: plane.http.get(f"{ASSETS}/{asset['assetId']}").status_code == 404)
        assert ok(plane.http.get(ASSETS)) == {"assets": []}
        up.stop()
