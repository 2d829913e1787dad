"""The handoff file, which passes a cluster's registration on to the installation of its agent.

`fnplane cluster register` writes it, and `fnplane cluster install` or Helm reads it. It uses the same field names as
NVCF's equivalent file, and holds no secret.
"""

from pathlib import Path
from typing import Annotated, Any, Literal, Self
from uuid import UUID

import yaml
from pydantic import Field, ValidationError

from fnplane.client.local import replace_file
from fnplane_contracts.base import ApiModel, unsupported_field
from fnplane_contracts.errors import Misconfigured

_UnsupportedOverride = Annotated[
    None, unsupported_field("is not supported: give the name in the URL, and make it resolve")
]


class HandoffEndpoints(ApiModel):
    """How the cluster's agent reaches the control plane."""

    identity_source: Literal["psat"] = "psat"
    """How the agent authenticates. Only projected service account tokens are supported."""
    icms_service_url: str = Field(alias="icmsServiceURL")
    """The URL of the control plane, or of `icms`, its service that manages clusters."""
    reval_service_url: str | None = Field(None, alias="revalServiceURL")
    """The URL of `reval`, the service that validates Helm charts, if it is not at the control plane's URL."""
    nats_url: str | None = Field(None, alias="natsURL")
    """The URL of the NATS message bus. If it is unset, the agent asks the control plane for the URL."""
    icms_service_host_header_override: _UnsupportedOverride = None
    nats_host_override: _UnsupportedOverride = None
    # These fields are fnplane's additions to NVCF's format.
    ess_service_url: str | None = Field(None, alias="essServiceURL")
    """The URL of `ess`, the service that stores secrets, if it is not at the control plane's URL."""
    ca_bundle: str | None = None
    """The CA certificates, in PEM, that the agent and its workers trust."""
    allow_plaintext: bool | None = None
    """Allow traffic to the control plane without TLS."""


class HandoffFile(ApiModel):
    """The contents of the file that `fnplane cluster register` writes for installing a cluster's agent.

    It has the cluster's ids, the account that owns the cluster, and the control plane's URLs.
    """

    cluster_id: UUID = Field(alias="clusterID")
    cluster_group_id: UUID = Field(alias="clusterGroupID")
    nca_id: str = Field(alias="ncaID")
    region: str
    cluster_name: str | None = None
    self_managed: HandoffEndpoints

    @classmethod
    def read(cls, file: Path) -> Self:
        try:
            # Load every scalar as text, so that an account named 0123 or a region named no keeps its spelling.
            return cls.model_validate(yaml.load(file.read_bytes(), yaml.BaseLoader))
        except OSError as error:
            raise Misconfigured(f"{file} cannot be read: {error.strerror}.") from None
        except yaml.YAMLError as error:
            raise Misconfigured(f"{file} is not YAML: {' '.join(str(error).split())}") from None
        except ValidationError as error:
            first_error = error.errors()[0]
            field = ".".join(map(str, first_error["loc"])) or "its content"
            raise Misconfigured(f"{file}: {field}: {first_error['msg'].removeprefix('Value error, ')}") from None

    def write(self, file: Path) -> None:
        text = yaml.safe_dump(self.model_dump(mode="json", exclude_none=True), sort_keys=False)
        try:
            replace_file(file, text, mode=0o644)
        except OSError as error:
            raise Misconfigured(f"{file} cannot be written: {error.strerror}. Choose another --output.") from None

    def backend_spec(self) -> dict[str, Any]:
        """Return this registration as spec fields of an `NVCFBackend`.

        That is the Kubernetes custom resource from which fnplane's operator sets up the cluster's agent.
        """
        endpoints = {name: value for name, value in self.self_managed.model_dump(exclude_none=True).items() if value}
        cluster = self.model_dump(mode="json", exclude_none=True, exclude={"nca_id", "self_managed"})
        reval = self.self_managed.reval_service_url
        return {
            **({"miniService": {"helmReValServiceURL": reval}} if reval else {}),
            "accountConfig": {"ncaID": self.nca_id},
            "clusterConfig": cluster,
            "icmsConfig": {name: endpoints[name] for name in ("icmsServiceURL", "essServiceURL") if name in endpoints},
            "agentConfig": {
                name: endpoints[name] for name in ("natsURL", "caBundle", "allowPlaintext") if name in endpoints
            },
        }
