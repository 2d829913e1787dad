"""The requests and responses for validating and rendering a Helm chart, in NVCF's format."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self

from pydantic import Field

from fnplane_contracts.base import ApiModel, Integer, Text
from fnplane_contracts.charts import RELEASE_NAME, Chart, ChartPolicyName, ExtraTypes, Values, host_of
from fnplane_contracts.errors import Invalid
from fnplane_contracts.workloads import canonical_registry

RenderedObject = dict[str, Any]
"""A Kubernetes object, as JSON."""
_MAX_ERRORS_SHOWN = 20
_Name = Annotated[str, Field(pattern=r"^([a-z0-9]([a-z0-9-]*[a-z0-9])?)?$", max_length=63)]


class DockerAuth(ApiModel):
    """The credentials for one registry, as in Docker's `config.json`."""

    auth: str = Field("", repr=False)
    """Base64 of `user:password`."""


class DockerConfig(ApiModel):
    """Registry credentials in the format of Docker's `config.json`."""

    auths: dict[str, DockerAuth] = Field(default_factory=dict)
    """The credentials, by registry host or URL."""


class RegistryAuthConfig(ApiModel):
    """The registry credentials to try when fetching a chart or checking its images."""

    k8s_secrets: Annotated[list[DockerConfig], Field(max_length=256)] = Field(default_factory=list, alias="k8sSecrets")
    """Sets of registry credentials, each in the format of Docker's `config.json`.

    If several credentials match a registry, each is tried.
    """

    @classmethod
    def of(cls, by_host: Mapping[str, Iterable[str]]) -> Self:
        configs = [
            DockerConfig(auths={host: DockerAuth(auth=auth)})
            for host, credentials in by_host.items()
            for auth in credentials
        ]
        return cls.model_validate({"k8sSecrets": configs})

    def credentials_for(self, host: str) -> list[str]:
        """Return the base64 credentials for a registry host.

        As in Docker's `config.json`, an entry in `auths` may be keyed by a URL instead of a bare host. Both forms
        match.
        """
        entries = (entry for config in self.k8s_secrets for entry in config.auths.items())
        registry = canonical_registry(host)
        return [entry.auth for key, entry in entries if entry.auth and canonical_registry(host_of(key)) == registry]


class ValidationPolicy(ApiModel):
    """A policy to validate a chart against."""

    id: Annotated[Text, Field(max_length=256)] = ""
    """An id that the caller chooses, which is repeated in the policy's result."""
    name: ChartPolicyName
    """The name of the set of rules that the Helm chart is validated against."""
    allowed_extra_kubernetes_types: ExtraTypes = Field(default_factory=list)
    """Additional Kubernetes object types that the chart may create."""


class ChartValidationRequest(ApiModel):
    """A request to validate or render a Helm chart."""

    helm_chart: Annotated[Text, Field(min_length=1, max_length=2048)]
    """The chart's URL: either the `https://` URL of a chart archive, or an `oci://` reference."""
    configuration: Values = Field(default_factory=dict)
    """The Helm values to render the chart with."""
    release_name: _Name = RELEASE_NAME
    """The Kubernetes namespace to render the chart for, if `namespace` is not given.

    Despite its name, this field does not set the Helm release name. fnplane uses the same release name for every chart.
    """
    namespace: _Name = ""
    """The namespace to render the chart for."""
    helm_chart_service_name: Annotated[Text, Field(max_length=253)] = ""
    """The name of the Kubernetes Service that receives calls."""
    helm_chart_service_port: Annotated[Integer, Field(ge=0, le=65535)] = 0
    """The port of the chart's Kubernetes Service that receives calls."""
    k8s_version: Annotated[Text, Field(max_length=64)] = Field("", alias="k8sVersion")
    """The Kubernetes version that the chart sees in `.Capabilities`."""
    api_versions: Annotated[
        list[Annotated[str, Field(pattern=r"^[A-Za-z0-9_./-]{1,253}$")]], Field(max_length=1000)
    ] = Field(default_factory=list)
    """The API versions that the chart sees in `.Capabilities`."""
    helm_registry_auth_config: RegistryAuthConfig = RegistryAuthConfig()
    """The credentials for fetching the chart."""
    image_registry_auth_config: RegistryAuthConfig = RegistryAuthConfig()
    """The credentials for checking the chart's images."""
    api_key: str = Field("", repr=False)
    """An API key for NGC, NVIDIA's registry. It is sent only to NGC's hosts."""
    validate_images: bool | None = None
    """Whether to check that the chart's images can be pulled. By default, `reval`'s settings decide."""
    validation_policies: Annotated[list[ValidationPolicy], Field(max_length=16)] = Field(default_factory=list)
    """The policies that a validation request checks. The chart is valid if it passes any of them."""
    validation_policy: ValidationPolicy | None = None
    """The policy that the chart must pass. Only the `/render` route uses this field."""

    @classmethod
    def for_chart(cls, chart: Chart, port: int, credentials: Iterable[str]) -> Self:
        types = chart.policy.extra_kubernetes_types
        policy = ValidationPolicy(id="asked", name=chart.policy.name, allowed_extra_kubernetes_types=types)
        return cls(
            helm_chart=chart.url,
            configuration=chart.configuration,
            helm_chart_service_name=chart.service_name or "",
            helm_chart_service_port=port,
            helm_registry_auth_config=RegistryAuthConfig.of({host_of(chart.url): credentials}),
            validation_policies=[policy],
            validation_policy=policy,
        )


class PolicyResult(ApiModel):
    """The result of validating a chart against one policy."""

    id: str
    """The policy's id, from the request."""
    valid: bool
    """Whether the chart passes the policy."""
    validation_errors: list[str]
    """The ways in which the chart breaks the policy."""


class ChartValidationResponse(ApiModel):
    """The result of validating or rendering a Helm chart."""

    valid: bool
    """Whether the chart is valid."""
    validation_errors: list[str]
    """The reasons why the chart is not valid."""
    validation_policies: list[PolicyResult] | None = None
    """The result for each requested policy."""
    registries: list[str] = Field(default_factory=list)
    """The registries of the chart's images."""
    output: list[RenderedObject] | None = None
    """The rendered Kubernetes objects, in the response to a render request."""

    def require_valid(self) -> Self:
        """Return this response if the chart is valid. Otherwise raise `Invalid`, listing up to 20 of the errors."""
        if self.valid:
            return self
        more = len(self.validation_errors) - _MAX_ERRORS_SHOWN
        errors = self.validation_errors[:_MAX_ERRORS_SHOWN] + ([f"And {more} more."] if more > 0 else [])
        raise Invalid(f"The chart is not valid. {' '.join(errors)}")
