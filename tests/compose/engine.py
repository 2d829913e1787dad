"""A private Docker engine with Compose, and a runner for the repository's docker-compose.yaml."""

from tests.containers.engine import Engine
from tests.servers.programs import conda_environment

COMPOSE_VERSION = "5.5.1"


class ComposeEngine(Engine):
    def __init__(self):
        super().__init__()
        home = conda_environment(f"docker-compose-{COMPOSE_VERSION}", f"docker-compose={COMPOSE_VERSION}")
        self.compose_program = next(path for path in home.rglob("docker-compose") if path.is_file())
