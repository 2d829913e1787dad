"""Tests of parsing a cluster's handoff file, and the specification of an NVCFBackend custom resource."""

from uuid import uuid4

import pytest

from fnplane.admin.cluster.handoff import HandoffFile
from fnplane_contracts.errors import Invalid, Misconfigured
from fnplane_operator.backend import effective_spec

SPEC = {
    "version": "1",
    "nvcaImageConfig": {"repository": "r"},
    "clusterConfig": {"clusterID": str(uuid4())},
    "icmsConfig": {"icmsServiceURL": "https://plane"},
    "agentConfig": {"natsURL": "tls://bus"},
}


def test_overrides_are_merged_into_the_specification():
    gates = ["CordonMaintenance", "-EnforceContainerFunctionResourceLimits", "-KAIScheduler"]
    overrides = {"agentConfig": {"workerDegradationPeriod": "1h30m"}, "featureGate": {"values": gates}, "version": "2"}
    spec = effective_spec(SPEC | {"overrides": overrides})
    assert (spec.image, spec.maintenance, spec.pod_options.enforce_shares) == ("r:2", "cordon", False)
    assert (spec.agent_config.nats_url, spec.agent_config.worker_degradation_period.seconds) == ("tls://bus", 5400)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"featureGate": {"values": ["CordonMaintenanse"]}}, "spec.featureGate.values: CordonMaintenanse is not one"),
        ({"agentConfig": {"natsUrl": "tls://bus"}}, "spec.agentConfig.natsUrl"),
        ({"agentConfig": {"volumes": [{"name": "a", "accounts": ["*"]}]}}, "either a hostPath or a claim"),
        ({"agentConfig": {"workload": {"workerResources": {"requests": {"cpu": "1 core"}}}}}, "must be a quantity"),
        (
            {"agentConfig": {"workload": {"workerResources": {"requests": {"memory": "2Gi"}}}}},
            "more than limits.memory",
        ),
        ({"agentConfig": {"workload": {"tolerations": [{"value": "a"}]}}}, "tolerations.0: a toleration has a key"),
        ({"agentConfig": {"workload": {"instanceTypes": {"H100_8x": {}}}}}, "instanceTypes.H100_8x"),
        (["version"], "spec"),
    ],
)
def test_a_specification_is_refused_by_field(overrides, message):
    with pytest.raises(Invalid, match=message):
        effective_spec(SPEC | {"overrides": overrides})


HANDOFF = f"""clusterID: {uuid4()}
clusterGroupID: {uuid4()}
ncaID: 0123
region: no
selfManaged:
  identitySource: psat
  icmsServiceURL: https://plane
  natsURL: ""
  natsHostOverride: ""
  revalServiceURL: https://reval
"""


def test_handoff_file_may_have_a_bom_crlf_and_unquoted_strings(tmp_path):
    (tmp_path / "a").write_bytes(HANDOFF.replace("\n", "\r\n").encode("utf-8-sig"))
    spec = effective_spec(SPEC | HandoffFile.read(tmp_path / "a").backend_spec())
    assert (spec.account_config.nca_id, spec.cluster_config.region, spec.agent_config.nats_url) == ("0123", "no", None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "its content"),
        ("a: [", "is not YAML.*line 1"),
        (HANDOFF.replace("clusterID", "clusterId"), "clusterID: Field required"),
        (HANDOFF.replace("psat", "spire"), "selfManaged.identitySource"),
        (HANDOFF.replace('natsHostOverride: ""', "natsHostOverride: bus"), "natsHostOverride: is not supported"),
    ],
)
def test_a_bad_handoff_file_is_refused_by_field(tmp_path, text, message):
    (tmp_path / "a").write_text(text)
    with pytest.raises(Misconfigured, match=message):
        HandoffFile.read(tmp_path / "a")
