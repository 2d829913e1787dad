"""Tests of the routes that manage telemetry endpoints. Nothing is deployed, so no endpoint is contacted."""

from uuid import uuid4

import pytest

from tests.support.otlp import TELEMETRIES, add_telemetry, telemetry, telemetry_refs
from tests.support.plane import CONTAINER, bearer, ok, refused


@pytest.mark.also_distributed
def test_telemetry_hides_its_secret_and_cannot_be_deleted_while_a_function_uses_it(plane):
    body = telemetry(types=["LOGS", "TRACES"], value="s3cret-otel")
    created = ok(plane.http.post(TELEMETRIES, json=body))["telemetry"]
    path, secret_path = (
        f"{TELEMETRIES}/{created['telemetryId']}",
        f"/v2/nvcf/secrets/telemetries/{created['telemetryId']}",
    )
    assert created.keys() == {"telemetryId", "name", "endpoint", "protocol", "provider", "types", "createdAt"}
    assert created["name"] == body["secret"]["name"]
    assert ok(plane.http.get(path)) == {"telemetry": created}
    assert created in ok(plane.http.get(TELEMETRIES))["telemetries"]
    refused(plane.http.post(TELEMETRIES, json=body), 400, "already a telemetry named")

    refused(
        plane.http.post("/v2/nvcf/functions", json=CONTAINER | {"telemetries": telemetry_refs(created)}),
        400,
        "type METRICS",
    )
    telemetries = telemetry_refs(created, "logs", "traces") | {"tracesSampleRatio": 0.25}
    function = plane.register(CONTAINER | {"telemetries": telemetries})
    assert ok(plane.http.get(function.path))["function"]["telemetries"] == telemetries
    refused(plane.http.delete(path), 400, f"Function {function.id} uses")

    secret = {"secret": {"name": f"{created['name']}-2", "value": "new"}}
    other_account = bearer(
        plane.key("manage_telemetries", "update_secrets", "register_function", account="another")["value"]
    )
    refused(plane.http.put(secret_path, json=secret, headers=other_account), 404, "has no telemetry")
    refused(plane.http.delete(path, headers=other_account), 404, "has no telemetry")
    refused(
        plane.http.post("/v2/nvcf/functions", json=CONTAINER | {"telemetries": telemetries}, headers=other_account),
        404,
        "has no telemetry",
    )
    only = [("function", f"{function.id}/{function.version_id}")]
    narrow = bearer(plane.key("manage_telemetries", "update_secrets", resources=only)["value"])
    for method, target, sent in [("POST", TELEMETRIES, body), ("PUT", secret_path, secret), ("DELETE", path, None)]:
        refused(plane.http.request(method, target, json=sent, headers=narrow), 403, "account-functions")
    ok(plane.http.put(secret_path, json=secret), 204)
    assert ok(plane.http.get(path))["telemetry"]["name"] == secret["secret"]["name"]

    plane.clear()
    ok(plane.http.delete(path), 204)
    refused(plane.http.get(path), 404, "has no telemetry")
    refused(plane.http.put(secret_path, json=secret), 404, "has no telemetry")


def test_a_telemetry_that_could_not_work_is_refused_with_the_reason(plane):
    for body, fragment in [
        (telemetry(provider="DATADOG"), "DATADOG is reached through a collector"),
        (telemetry(provider="PROMETHEUS"), "only METRICS"),
        (telemetry(provider="GRAFANA_CLOUD", protocol="GRPC"), "only over HTTP"),
        (telemetry(provider="GRAFANA_CLOUD"), "instanceId and apiKey"),
        (telemetry(value="s3cret\r\nhost: other"), "one line of ASCII"),
        (telemetry(value="s3cret" * 2000), "8192 bytes"),
        (telemetry(types=[]), "types"),
        (telemetry("https://otel.example/otlp", protocol="GRPC"), "no path"),
        (telemetry("https://me:s3cret@otel.example"), "no user name"),
        (telemetry("file:///etc/passwd"), "http://"),
        (telemetry("http://otel.example:99999"), "http://"),
        (telemetry("http://[:::]"), "http://"),
        (telemetry("http://localhost:4318"), "FNPLANE_ALLOWED_HOSTS=localhost:4318"),
        (telemetry("http://[::ffff:127.0.0.1]"), "loopback"),
        (telemetry("2130706433:4317", protocol="GRPC"), "loopback"),
    ]:
        assert "s3cret" not in refused(plane.http.post(TELEMETRIES, json=body), 400, fragment)["detail"]
    for telemetries in ({"tracesTelemetryId": str(uuid4()), "tracesSampleRatio": 2}, {"tracesSampleRatio": 1}):
        refused(
            plane.http.post("/v2/nvcf/functions", json=CONTAINER | {"telemetries": telemetries}), 400, "telemetries"
        )


@pytest.mark.also_distributed
def test_racing_requests_fill_the_quota_exactly(plane):
    key = bearer(plane.key("manage_telemetries", account=f"team-{uuid4().hex[:8]}")["value"])
    for _ in range(46):
        add_telemetry(plane, headers=key)
    responses = list(plane.threads.map(lambda _: plane.http.post(TELEMETRIES, json=telemetry(), headers=key), range(8)))
    assert sorted(response.status_code for response in responses) == [200] * 4 + [400] * 4
    assert len(ok(plane.http.get(TELEMETRIES, headers=key))["telemetries"]) == 50
