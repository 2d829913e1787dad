"""Builds the deployment response from a stored version. The other deployment models are in `fnplane_contracts`."""

from typing import Self

from fnplane_api.versions.store import FunctionVersion
from fnplane_contracts.api.deployments import DeploymentView
from fnplane_contracts.base import ApiModel


class DeploymentResponse(ApiModel):
    deployment: DeploymentView
    """The deployment."""

    @classmethod
    def of(cls, version: FunctionVersion) -> Self:
        deployment = version.deployment
        assert deployment
        return cls(
            deployment=DeploymentView(
                deployment_id=deployment.id,
                function_id=version.function_id,
                function_version_id=version.id,
                function_name=version.definition.name,
                nca_id=version.account,
                function_status=version.status,
                deployment_specifications=deployment.specs,
                health_info=deployment.health or None,
                warm_until=deployment.warm_until,
                created_at=deployment.created_at,
                last_updated_at=deployment.updated_at,
            )
        )
