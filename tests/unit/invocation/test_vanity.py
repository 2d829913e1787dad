"""Tests of vanity hosts, which are custom host names for functions.

They cover reading the hosts' configuration file, finding the model's name in a multipart form, and choosing which calls
to copy to a second function (shadow traffic).
"""

from uuid import UUID

import pytest

from fnplane_contracts.errors import Invalid, Misconfigured
from fnplane_invocation.frontends.vanity import bodies, shadows
from fnplane_invocation.frontends.vanity.file import VanityFile
from fnplane_invocation.frontends.vanity.model import JsonEntry

ID = "11111111-1111-4111-8111-111111111111"
GOOD = f"""\
usual: &usual
  functionID: {ID}
v2config:
  vanity:
    ai:
      host: AI.example.com
      paths:
        detect:
          <<: *usual
          path: /v1/detect
          eol: 2030-01-31T00:00:00Z
          customHeaders:
            X-Tier: 010
  openai:
    host: ai.example.com
    chatCompletions:
      old:
        modelName: 1.10
        functionId: {ID}
        functionVersionID: ""
        shadowModelNames: [no]
      new:
        modelName: no
        functionID: {ID}
"""


@pytest.fixture
def file(tmp_path):
    return tmp_path / "vanity.yaml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_are_read_as_they_were_written(file, encoding):
    file.write_text(GOOD, encoding, newline="\r\n")
    site = VanityFile(file).hosts["ai.example.com"]
    entry = site.paths["/v1/detect"]
    assert (entry.function_id, entry.end_of_life) == (UUID(ID), "2030-01-31T00:00:00Z")
    assert entry.headers == [(b"x-tier", b"010")]
    assert site.models["/v1/chat/completions"].keys() == {"1.10", "no"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("host: AI.example.com", "host: https://ai.example.com", "line 6: v2config.vanity.ai.host"),
        ("host: AI.example.com", "host: sis.example.com", "line 6: .* platform's own"),
        ("/v1/detect", "/v1/keys", "line 10: .* platform's own"),
        ("/v1/detect", "/v1/chat/completions", "line 10: .* already serves"),
        ("          path:", "\t  path:", "line 10: "),
        ("path: /v1", "paht: /v1", "line 10: .*paht: there is no such field"),
        ("2030-01-31T00:00:00Z", "2030", "line 11: .* must be a time"),
        ("2030-01-31T00:00:00Z", "2030-01-31 00:00", "line 11: .*timezone"),
        *(
            ("X-Tier", name, "line 13: .* only the platform")
            for name in ["Authorization", "NVCF-SUB", "Function_Id", "Forwarded"]
        ),
        ("010", '"a\\r\\nb: c"', "line 13: "),
        ("functionId: 1", "functionId: x", "line 19: .*functionID"),
        ('functionVersionID: ""', "shadowPercentage: 0", "line 20: .*shadowPercentage"),
        ('functionVersionID: ""', f"FunctionID: {ID}", "line 20: FunctionID is given twice"),
        ("[no]", "[yes]", "line 21: .* yes is not another model"),
        ("      new:", "      old:", "line 22: old is given twice"),
        ("modelName: 1.10", "modelName: no", "line 21: .* not another model"),
        ("modelName: no", "modelName: \udce9", "line 23: is not UTF-8"),
        *(("AI.example.com", f'"\\{code}"', "line 6: .* out of range") for code in ["UFFFFFFFF", "U00110000"]),
        ("modelName: no", 'modelName: "\\ud800"', "line 23: .* no character"),
        (GOOD, "", "line 1: v2config"),
        (GOOD, "- a", "line 1: the file: must be a mapping"),
        (GOOD, "v2config: &a {vanity: *a}", "line 1: is nested too deep"),
    ],
)
def test_error_is_reported_with_its_line(file, old, new, message):
    file.write_text(GOOD.replace(old, new), errors="surrogateescape")
    with pytest.raises(Misconfigured, match=message):
        VanityFile(file)


async def test_last_good_file_stays_in_use_and_each_error_is_logged_once(file, caplog):
    file.write_text(GOOD)
    vanity = VanityFile(file)
    for change in (lambda: file.write_text("v2config: ["), file.unlink):
        change()
        await vanity.reload()
        await vanity.reload()
        assert "ai.example.com" in vanity.hosts
    assert [record.levelname for record in caplog.records] == ["ERROR", "ERROR"]
    file.write_text("v2config: {}")
    await vanity.reload()
    assert not vanity.hosts


def form(disposition):
    return f"--x\r\nContent-Disposition: form-data; {disposition}\r\n\r\npainter\r\n--x--".encode()


@pytest.mark.parametrize("boundary", [b"boundary=x", b'charset=utf-8; Boundary="x"'])
@pytest.mark.parametrize("name", ['name="model"', "NAME=model", 'filename="a\\"; name=b"; name="model"'])
def test_the_model_is_found_in_a_form(boundary, name):
    assert bodies.read_model(form(name), b"multipart/form-data; " + boundary) == "painter"


@pytest.mark.parametrize(
    ("boundary", "name", "message"),
    [
        *((it, "name=model", "boundary") for it in [b"", b"boundary*0=a; boundary*=b", b"boundary*=idna''x"]),
        *((b"boundary=x", it, "model") for it in ["name*0=a; name*=b", 'filename="; name=model"', "name=é"]),
    ],
)
def test_a_form_that_cannot_be_read_is_refused(boundary, name, message):
    with pytest.raises(Invalid, match=message):
        bodies.read_model(form(name), b"multipart/form-data; " + boundary)


def test_shadows_can_be_sampled_by_key():
    fields = {"modelName": "m", "functionID": ID, "shadowPercentage": 25, "shadowSamplingMethod": "perBearerKey"}
    entry = JsonEntry.model_validate(fields)
    first, second = ([shadows.is_sampled(entry, b"Bearer %d" % key) for key in range(400)] for _ in range(2))
    assert first == second
    assert 70 < sum(first) < 130
