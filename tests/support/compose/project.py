"""A private Docker engine with Compose, and a runner for the repository's docker-compose.yaml."""

import os
import shlex

from tests.support.cgroups import SERVING_WEIGHT, set_cpu_weight
from tests.support.compose import images
from tests.support.containers.engine import DockerEngine, checked_output
from tests.support.servers.programs import conda_environment


class ComposeProject:
    """Runs `docker compose` on the repository's unmodified docker-compose.yaml.

    `variables` are environment variables for every command. Tests use them to select substitute images.

    The constructor starts nothing, and `engine` must already be running. `up()` starts the services and waits for them.
    Calling the object runs any Compose command, asserts that it succeeds, and returns its output.
    """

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
        return checked_output(self.attempt(*arguments, **options))

    def attempt(self, *arguments, variables=None, **options):
        """Run a Compose command, and return its result without checking the exit code."""
        variables = self._variables | (variables or {})
        return self._engine.attempt(*self._command, *arguments, variables=variables, **options)

    def up(self, **variables):
        set_cpu_weight(self._engine.directory.name, 1)
        result = self.attempt("up", "--wait", "--wait-timeout", "600", variables=variables)
        set_cpu_weight(self._engine.directory.name, SERVING_WEIGHT)
        assert result.returncode == 0, f"{result.stderr[-4000:]}\n{self('logs', '--tail', '25')}"

    def shell(self, arguments, **variables):
        """Run a Compose command through `sh`, so that it can use pipes and redirections as the docs do."""
        line = f"{shlex.join(map(str, self._command))} {arguments}"
        return checked_output(self._engine.attempt("sh", "-c", line, variables=self._variables | variables))

    def python(self, service, program):
        """Run Python source in a service's container, and return its output."""
        return self("exec", "-T", service, "python", "-", input=program)


COMPOSE_VERSION = "5.5.1"


def compose_program():
    home = conda_environment(f"docker-compose-{COMPOSE_VERSION}", f"docker-compose={COMPOSE_VERSION}")
    return next(path for path in home.rglob("docker-compose") if path.is_file())


class ComposeEngine(DockerEngine):
    """A `DockerEngine` with Compose. The constructor installs Compose, and a `with` block starts the engine."""

    def __init__(self):
        super().__init__()
        self.compose_program = compose_program()
