"""Installs the servers and tools that tests need, and builds the large image layers, before the tests run.

This keeps downloads from counting against a test's timeout. Anything that this script does not install is installed by
the first test that needs it.
"""

from tests.support.compose.images import python_and_wheels
from tests.support.compose.project import compose_program
from tests.support.containers.engine import PodmanEngine
from tests.support.containers.python_image import python_image
from tests.support.containers.stand_in import stand_in_image
from tests.support.helm.cli import HELM_VERSIONS, install_helm
from tests.support.kubernetes import images
from tests.support.kubernetes.cluster import install_kubernetes
from tests.support.model_folder import model_files, model_wheels
from tests.support.servers import programs
from tests.support.servers.chat_model import chat_example
from tests.support.servers.process import run_in_parallel
from tests.support.web import web_apps_python


def from_debian():
    programs.install_debian_packages(PodmanEngine.packages | {"chromium": "chromium", "faketime": "faketime"})
    programs.promtool_program()
    stand_in_image()
    python_image()
    images.libraries_layer()


def from_conda():
    programs.vault_program()
    programs.prometheus_program()
    for version in HELM_VERSIONS:
        install_helm(version)
    compose_program()
    python_and_wheels()
    chat_example()
    web_apps_python()
    install_kubernetes()


def from_maven_and_go():
    programs.cassandra_class_path()
    programs.nats_program()
    programs.oasdiff_program()
    model_files()
    model_wheels()


run_in_parallel(lambda install: install(), [from_debian, from_conda, from_maven_and_go])
for build in (images.cassandra, images.nats, images.openbao):
    build()
