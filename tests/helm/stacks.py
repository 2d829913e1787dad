"""Installs Helm 3 and Helm 4, and runs them on this repository's charts."""

import json
import os
import subprocess
from pathlib import Path

import yaml

from tests.kubernetes.helm import HELMS, helm_of
from tests.waiting import DEADLINE

CHARTS = Path(__file__).parents[3] / "helm"


def run(*command, input=None, **variables):
    """Run a command with extra environment variables. It has no kubeconfig unless `KUBECONFIG` is among them."""
    environment = os.environ | {"KUBECONFIG": os.devnull} | {name: str(it) for name, it in variables.items()}
    return subprocess.run(
        list(map(str, command)), input=input, env=environment, capture_output=True, text=True, timeout=10 * DEADLINE
    )


def template(chart, namespace, values, *options, version=HELMS[0]):
    where = [CHARTS / chart, "--namespace", namespace, "--kube-version", "1.34.0"]
    return run(helm_of(version), "template", chart, *where, "--values", "-", *options, input=json.dumps(values))


def objects(done):
    assert done.returncode == 0, done.stderr
    return [each for each in yaml.load_all(done.stdout, yaml.CSafeLoader) if each]


def of_kind(found, kind):
    """Return the objects of one kind, by name."""
    return {each["metadata"]["name"]: each for each in found if each["kind"] == kind}
