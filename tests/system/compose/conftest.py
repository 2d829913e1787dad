"""Fixtures that run docker-compose.yaml on a private Docker engine."""

import pytest

from tests.support.compose import images
from tests.support.compose.project import ComposeEngine, ComposeProject


@pytest.fixture(scope="module")
def engine():
    with ComposeEngine() as engine:
        yield engine


@pytest.fixture(scope="module")
def base_image(engine):
    return images.python(engine)


@pytest.fixture(scope="module")
def compose(engine, base_image):
    stand_ins = {
        "FNPLANE_BASE_IMAGE": base_image,
        "HELM_IMAGE": images.helm(engine),
        "CASSANDRA_IMAGE": images.cassandra(engine),
        "NATS_IMAGE": images.nats(engine),
        "OPENBAO_IMAGE": images.openbao(engine),
    }
    compose = ComposeProject(engine, stand_ins)
    compose.up()
    return compose
