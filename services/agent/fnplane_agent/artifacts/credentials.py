"""Fetches an account's credentials for the server that hosts a model or a resource."""

from fnplane_agent.instances.secrets import RegistryLogin, SecretSource
from fnplane_contracts.agents import AssertionPurpose, Assignment
from fnplane_contracts.artifacts import Artifact
from fnplane_contracts.errors import NotFound


async def artifact_credentials(
    secrets: SecretSource, assignment: Assignment, artifact: Artifact
) -> list[RegistryLogin]:
    """Return the account's credentials for the server that hosts a model or a resource.

    The list is empty if the account has stored no credentials for that server.
    """
    assertion = await secrets.icms.assertion(secrets.cluster_id, assignment.instance_id, AssertionPurpose.MODELS)
    try:
        stored = await secrets.ess.read(artifact.secrets_path(assignment.launch.account), assertion.token)
    except NotFound:
        return []
    return [RegistryLogin.decode(value) for value in stored.data.values()]
