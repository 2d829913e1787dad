"""Fetches an account's credentials for the server that hosts a model or a resource."""

from fnplane_agent.secrets import RegistryLogin, SecretSource
from fnplane_core.artifacts import Artifact
from fnplane_core.clients.agent_link import Assignment, Purpose
from fnplane_core.errors import NotFound


async def artifact_logins(secrets: SecretSource, assignment: Assignment, artifact: Artifact) -> list[RegistryLogin]:
    """Return the account's credentials for the artifact's source. The list is empty if it has stored none."""
    assertion = await secrets.link.assertion(secrets.cluster_id, assignment.instance_id, Purpose.MODELS)
    try:
        found = await secrets.ess.read(artifact.secrets_path(assignment.launch.account), assertion.token)
    except NotFound:
        return []
    return [RegistryLogin.decode(value) for value in found.data.values()]
