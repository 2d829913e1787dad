"""Tests of assets: files that a caller uploads once and then references in calls."""

import hashlib
import json
import os
from pathlib import Path
from uuid import uuid4

import psutil
import pytest

from tests.support.assets import ASSETS, create_asset, download_url
from tests.support.commands import Up
from tests.support.grpc_helpers import script_function
from tests.support.plane import bearer, ok, refused
from tests.support.polling import LONG_POLL_SECONDS, start_long_pending_call
from tests.support.sharing import share, until_call_status
from tests.support.teams import CALLER_SCOPES, Team
from tests.support.waiting import until

REFERENCES = "nvcf-input-asset-references"
MIB = 1 << 20


def sha(content):
    return hashlib.sha256(content).hexdigest()


@pytest.mark.also_distributed
def test_asset_is_transferred_by_signed_links_and_is_private_to_its_account(plane):
    asset, team = create_asset(plane), Team(plane, scopes=CALLER_SCOPES)
    path, download = f"{ASSETS}/{asset['assetId']}", download_url(plane, asset)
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
    for method, foreign_path in [("GET", path), ("GET", f"{path}/content-redirect"), ("DELETE", path)]:
        refused(team.send(method, foreign_path), 404, "There is no asset")
    refused(plane.http.post(ASSETS, json={"contentType": "a\r\nb: c", "description": "d"}), 400, "contentType")

    ok(plane.http.delete(path), 204)
    refused(plane.http.get(path), 404, "There is no asset")
    refused(plane.anonymous.get(download), 403, "gone")
    refused(plane.anonymous.put(asset["uploadUrl"], content=b"x"), 403, "gone")


@pytest.mark.also_distributed
def test_asset_link_stops_working_when_its_key_is_revoked(plane):
    key = plane.key("invoke_function")
    asset = create_asset(plane, b"kept", bearer(key["value"]))
    ok(plane.http.delete(f"/v1/keys/{key['id']}", headers=key["headers"]), 204)
    until(lambda: all(plane.anonymous.put(asset["uploadUrl"], content=b"kept").status_code == 403 for _ in range(4)))
    assert ok(plane.anonymous.get(download_url(plane, asset))) == b"kept"


def test_a_key_that_does_not_cover_the_account_reaches_only_the_assets_that_it_made(plane):
    team = Team(plane, scopes=CALLER_SCOPES)
    foreign_asset = f"{ASSETS}/{create_asset(plane, headers=team.headers)['assetId']}"
    for resources in [(), [("function", f"{uuid4()}/*")]]:
        narrow = bearer(plane.key("invoke_function", account=team.id, owner="ci", resources=resources)["value"])
        own = create_asset(plane, headers=narrow)["assetId"]
        assert [it["assetId"] for it in ok(team.get(ASSETS, headers=narrow))["assets"]] == [own]
        for method, path in [
            ("GET", foreign_asset),
            ("GET", f"{foreign_asset}/content-redirect"),
            ("DELETE", foreign_asset),
        ]:
            refused(team.send(method, path, narrow), 404, "There is no asset")
        foreign_asset = f"{ASSETS}/{own}"
    assert len(ok(team.get(ASSETS))["assets"]) == 3
    ok(team.send("DELETE", foreign_asset, narrow), 204)


@pytest.mark.also_distributed
def test_function_gets_the_callers_assets_in_a_directory_that_is_deleted_after_the_call(plane):
    function, team = script_function(plane, "asset_probe.py").deploy(), Team(plane, scopes=CALLER_SCOPES)
    share(function, team.id)
    until_call_status(200, function, team.headers)
    contents = [os.urandom(3 * MIB + 1), b"", b"small"]
    files = {create_asset(plane, content, team.headers)["assetId"]: sha(content) for content in contents}
    headers = team.headers | {REFERENCES: " , ".join([*files, *files]).upper()}
    for body, sent in [(b"", None), (large := os.urandom(3 * MIB), None), (b"ab", iter([b"a", b"b"]))]:
        seen = json.loads(ok(function.pexec(headers=headers, content=sent or body)))
        assert (seen["files"], seen["ids"], seen["body"]) == (files, ",".join(files), sha(body))
        until(lambda seen=seen: not Path(seen["directory"]).exists())
    envelope = {"requestHeader": {"inputAssetReferences": list(files)}, "requestBody": large.hex()}
    seen = ok(team.send("POST", f"/v2/nvcf/exec/{function.ids}", json=envelope))["response"]
    assert (seen["files"], seen["body"]) == (files, sha(f'"{large.hex()}"'.encode()))
    assert json.loads(ok(function.pexec()))["directory"] is None

    refused(function.pexec(headers={REFERENCES: next(iter(files))}), 404, "no asset")
    refused(function.pexec(headers={REFERENCES: create_asset(plane)["assetId"]}), 404, "no content")
    refused(function.pexec(headers={REFERENCES: "../" * 12}), 400, "UUID")
    refused(function.pexec(headers={REFERENCES: ",".join(str(uuid4()) for _ in range(101))}), 400, "at most")


@pytest.mark.slow
def test_asset_files_exist_while_a_call_is_pending_and_reach_a_queued_call(plane):
    function, asset = script_function(plane, "asset_probe.py").deploy(), create_asset(plane, b"content")["assetId"]
    root = Path(json.loads(ok(function.pexec(headers={REFERENCES: asset})))["directory"]).parent
    held = start_long_pending_call(function, LONG_POLL_SECONDS, {REFERENCES: asset})
    assert (root / held.headers["nvcf-reqid"] / asset).read_bytes() == b"content"
    with plane.connect() as connection:
        connection.sendall(function.raw_pexec(f"{REFERENCES}: {asset}", "content-length: 0"))
        function.until_queued(1)
    function.until_queued(0)
    queued = plane.threads.submit(function.pexec, headers={REFERENCES: asset})
    function.until_queued(1)
    function.touch("go")
    ok(function.poll(held))
    assert json.loads(ok(queued.result()))["files"] == {asset: sha(b"content")}
    until(lambda: not list(root.iterdir()))


@pytest.mark.slow
def test_largest_asset_is_streamed_and_a_larger_one_is_refused(tmp_path):
    def zeros(extra=b""):
        yield from (bytes(MIB) for _ in range(256))
        yield extra

    with Up(tmp_path, max_asset_bytes=256 * MIB) as up:
        plane, function = up.plane, script_function(up.plane, "asset_probe.py").deploy()
        status, before = Path(f"/proc/{up.process.pid}/status"), psutil.Process(up.process.pid).memory_info().rss
        asset = create_asset(plane, zeros())
        refused(plane.anonymous.put(asset["uploadUrl"], content=zeros(b"x")), 413, "FNPLANE_MAX_ASSET_BYTES")
        assert [blob.stat().st_size for blob in (up.data_dir / "blobs/assets").iterdir()] == [256 * MIB]
        response = function.pexec(LONG_POLL_SECONDS, headers={REFERENCES: asset["assetId"]})
        while response.status_code == 202:
            response = function.poll(response)
        assert json.loads(ok(response))["files"] == {asset["assetId"]: sha(bytes(256 * MIB))}
        peak_kib = int(status.read_text().partition("VmHWM:")[2].split()[0])
        assert peak_kib * 1024 - before < 64 * MIB
        ok(plane.http.delete(f"{ASSETS}/{asset['assetId']}"), 204)
        assert not list((up.data_dir / "blobs/assets").iterdir())
        up.stop()


@pytest.mark.slow
def test_links_expire_and_so_do_assets(tmp_path):
    with Up(tmp_path, asset_link_seconds=1, asset_seconds=4) as up:
        plane, asset = up.plane, create_asset(up.plane)
        until(lambda: plane.anonymous.put(asset["uploadUrl"], content=b"x").status_code == 403)
        until(lambda: plane.http.get(f"{ASSETS}/{asset['assetId']}").status_code == 404)
        assert ok(plane.http.get(ASSETS)) == {"assets": []}
        up.stop()
