"""Fixtures that run docker-compose.yaml on a private Docker engine."""

import os
import shlex

import pytest

from tests.compose import images
from tests.compose.engine import ComposeEngine
from tests.containers.engine import output_of


class Compose:
    """Runs `docker compose` on the repository's docker-compose.yaml. Only the images are replaced."""

    def __init__(self, engine, variables):
        self._engine = engine
        self._variables = variables
        self._command = [
            engine.compose_program,
            "--file",
            images.ROOT / "docker-compose.yaml",
            "--env-file",
            os.devnull,
        ]

    def __call__(self, *arguments, **options):
        return output_of(self.attempt(*arguments, **options))

    def attempt(self, *arguments, variables=None, **options):
        """Run a Compose command, and return its result without checking the exit code."""
        variables = self._variables | (variables or {})
        return self._engine.attempt(*self._command, *arguments, variables=variables, **options)

    def up(self, **variables):
        done = self.attempt("up", "--wait", "--wait-timeout", "600", variables=variables)
        assert done.returncode == 0, f"{done.stderr[-4000:]}\n{self('logs', '--tail', '25')}"

    def shell(self, arguments, **variables):
        """Run a Compose command through `sh`, so that it can use pipes and redirections as the docs do."""
        line = f"{shlex.join(map(str, self._command))} {arguments}"
        return output_of(self._engine.attempt("sh", "-c", line, variables=self._variables | variables))

    def python(self, service, program):
        """Run Python source in a service's container, and return its output."""
        return self("exec", "-T", service, "python", "-", input=program)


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
    compose = Compose(engine, stand_ins)
    compose.up()
    return compose
