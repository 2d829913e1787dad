"""Fetching an instance's secrets from `ess`, with an assertion that `icms` makes out for that instance alone."""

from dataclasses import dataclass
from uuid import UUID

from fnplane_core.clients.agent_link import AgentLink, Assignment, Purpose
from fnplane_core.clients.ess import EssClient, SecretData


@dataclass(frozen=True)
class SecretSource:
    cluster_id: UUID
    link: AgentLink
    ess: EssClient

    async def fetch(self, assignment: Assignment) -> SecretData | None:
        if assignment.launch.secrets_path is None:
            return None
        assertion = await self.link.assertion(self.cluster_id, assignment.instance_id, Purpose.SECRETS)
        return (await self.ess.read(assignment.launch.secrets_path, assertion.token)).data
