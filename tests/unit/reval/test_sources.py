"""Tests of which sources charts may be fetched from, and with which credentials."""

import hashlib
import json
import subprocess

import pytest

from tests.support.plane import bearer, refused
from tests.support.registries import encode_credentials
from tests.support.reval.charts import chart_of, helm_program, package_chart, push_chart
from tests.support.reval.objects import config_map

pytestmark = pytest.mark.real

CHART = chart_of(config_map("a"))


def auth_config(host, *texts):
    return {
        "helmRegistryAuthConfig": {"k8sSecrets": [{"auths": {host: {"auth": encode_credentials(it)}}} for it in texts]}
    }


def test_validation_always_needs_a_token(reval):
    key = reval.plane.key("deploy_function")["value"]
    for route in ("/v1/validate", "/v1/render"):
        refused(reval.plane.anonymous.post(route, json={}), 401, "Send an API key or a token")
        refused(reval.plane.anonymous.post(route, json={}, headers=bearer(key)), 403, "takes a token, not an API key")
        refused(reval.plane.http.post(route, json={}), 400, "helmChart")


def test_an_address_must_be_https_or_oci(reval, site):
    for url in (f"http://{site.host}/a.tgz", "file:///a.tgz", "./chart", "https://", "https://[", "--help"):
        assert "must begin with https:// or oci://" in reval.only_error(url)
    assert "hunter2" not in reval.only_error(f"https://me:hunter2@{site.host}/a.tgz")
    assert "not a valid reference" in reval.only_error(f"oci://{site.host}/../a")


def test_private_host_is_not_dialled_unless_allowed_even_by_a_redirect(reval, site, denied_site):
    url = denied_site.serve(CHART)
    site.page("/v2/a/manifests/1", lambda _: (401, {"www-authenticate": f'Bearer realm="{url}"'}, b""))
    for chart_url in (url, site.redirect("/away", url), f"oci://{denied_site.host}/a:1", f"oci://{site.host}/a:1"):
        assert f"FNPLANE_ALLOWED_HOSTS={denied_site.host}" in reval.only_error(chart_url)
    assert "without HTTPS" in reval.only_error(site.redirect("/plain", f"http://{site.host}/a.tgz"))
    assert "address that is not valid" in reval.only_error(site.redirect("/broken", "https://127.0.0.1:port/a.tgz"))
    assert "more than 10 times" in reval.only_error(site.redirect("/loop", "/loop"))
    assert denied_site.requests == []


def test_a_schema_makes_helm_fetch_nothing(reval, denied_site, tmp_path):
    (tmp_path / "local.json").write_text("false")
    for target in (denied_site.serve(b"false"), f"http://{denied_site.host}/a", f"file://{tmp_path}/local.json"):
        schemas = {"values.schema.json": json.dumps({"$ref": target})}
        subchart = package_chart(schemas | {"Chart.yaml": "{apiVersion: v2, name: sub, version: 1.0.0}"}, root="sub/")
        assert reval.objects(package_chart(schemas | {"charts/sub-1.0.0.tgz": subchart})) == []
    assert denied_site.requests == []
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "required": ["size"]}
    assert "size" in reval.only_error(package_chart({"values.schema.json": json.dumps(schema)}))


def test_credentials_are_tried_in_turn_and_do_not_follow_a_redirect_elsewhere(reval, site, mirror):
    redirect_headers = {"location": mirror.serve(CHART)}
    url = site.page(
        "/own", lambda it: (302, redirect_headers, b"") if encode_credentials("a:b") in str(it) else (401, {}, b"")
    )
    assert f"HELM registry credential for {site.host}" in reval.only_error(
        url, **auth_config(mirror.host, "a:b"), apiKey="key"
    )
    assert site.requests[-1] == ("/own", None)
    assert reval.objects(url, **auth_config(site.host, "a:wrong", "a:b")) == [config_map("a")]
    assert mirror.requests[-1][1] is None


def test_a_chart_that_helm_pushed_is_found_by_tag_by_digest_or_as_the_newest(reval, registry, tmp_path):
    for version in ("1.9.0", "1.10.0-rc.1", "1.10.0+build"):
        files = {"Chart.yaml": f"{{apiVersion: v2, name: pushed, version: {version}}}"}
        files["templates/a.yaml"] = json.dumps(config_map("a", version=version))
        (tmp_path / "chart.tgz").write_bytes(package_chart(files))
        push = [helm_program(), "push", "chart.tgz", f"oci://{registry.host}/team", "--plain-http"]
        output = subprocess.check_output(
            [*push, "--username=dev", "--password=open sesame"],
            cwd=tmp_path,
            env={"HOME": str(tmp_path)},
            stderr=subprocess.STDOUT,
            text=True,
        )
    newest, digest = "1.10.0+build", output.partition("Digest: ")[2].split()[0]
    for suffix, version in {":1.9.0": "1.9.0", **dict.fromkeys((":1.10.0+build", f"@{digest}", ""), newest)}.items():
        url = f"oci://{registry.host}/team/pushed{suffix}"
        assert reval.objects(url, **auth_config(registry.host, "dev:open sesame")) == [config_map("a", version=version)]
    assert "answered 401" in reval.only_error(push_chart(registry, CHART), **auth_config(registry.host, "dev:wrong"))


def test_registry_token_auth_works_and_chart_content_is_verified(reval, site, mirror):
    digest = f"sha256:{hashlib.sha256(CHART).hexdigest()}"
    layer = {"mediaType": "application/vnd.cncf.helm.chart.content.v1.tar+gzip", "digest": digest}
    realm = mirror.page(
        "/token", lambda it: (200, {}, b'{"token": "t"}') if encode_credentials("a:b") in str(it) else (401, {}, b"")
    )
    challenge = 401, {"www-authenticate": f'Bearer realm="{realm}",service="s",scope="repository:b:pull,push"'}, b""

    def put(path, content):
        site.page(f"/v2/b/{path}", lambda it: (200, {}, content) if it["authorization"] == "Bearer t" else challenge)

    url, auth = f"oci://{site.host}/b:1", auth_config(site.host, "a:wrong", "a:b")
    put("manifests/1", b'{"layers": []}')
    assert "not a Helm chart" in reval.only_error(url, **auth)
    put("manifests/1", json.dumps({"layers": [layer]}).encode())
    put(f"blobs/{digest}", CHART[:-1])
    assert "does not match its digest" in reval.only_error(url, **auth)
    put(f"blobs/{digest}", CHART)
    assert reval.objects(url, **auth) == [config_map("a")]
