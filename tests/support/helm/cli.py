"""Installs Helm 3 and Helm 4, and runs them on this repository's charts."""

import json
import os
import subprocess
from pathlib import Path

import yaml

from tests.support.servers.programs import conda_program
from tests.support.waiting import DEADLINE

HELM_VERSIONS = ("3.19.0", "4.2.0")


def install_helm(version):
    """Install this version of Helm if it is missing, and return the path of its program."""
    return conda_program("kubernetes-helm", version, "helm")


CHARTS = Path(__file__).parents[3] / "helm"


def run(*command, input=None, **variables):
    """Run a command with extra environment variables, and return its result without checking the exit code.

    The command gets an empty kubeconfig, unless `KUBECONFIG` is among those variables.
    """
    environment = os.environ | {"KUBECONFIG": os.devnull} | {name: str(it) for name, it in variables.items()}
    return subprocess.run(
        list(map(str, command)), input=input, env=environment, capture_output=True, text=True, timeout=10 * DEADLINE
    )


def template(chart, namespace, values, *options, version=HELM_VERSIONS[0]):
    chart_arguments = [CHARTS / chart, "--namespace", namespace, "--kube-version", "1.34.0"]
    return run(
        install_helm(version), "template", chart, *chart_arguments, "--values", "-", *options, input=json.dumps(values)
    )


def rendered_objects(result):
    assert result.returncode == 0, result.stderr
    return [each for each in yaml.load_all(result.stdout, yaml.CSafeLoader) if each]


def of_kind(manifests, kind):
    """Return the rendered Kubernetes objects of one kind, as a dict keyed by object name."""
    return {each["metadata"]["name"]: each for each in manifests if each["kind"] == kind}
