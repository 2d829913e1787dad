"""Tests of `fnplane doctor` on a real cluster."""

import json

import pytest

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]


def test_a_cluster_is_checked(rig):
    checked = rig.command("doctor", "--context", "test", "--json")
    findings = {it["subject"]: it for it in json.loads(checked.stdout)}
    levels = dict.fromkeys(("version", "rights", "keys", "nodes", "agent"), "ok") | {"network": "warn"}
    assert ({subject: it["level"] for subject, it in findings.items()}, checked.returncode) == (levels, 0)
    assert "4 H100" in findings["nodes"]["text"]
