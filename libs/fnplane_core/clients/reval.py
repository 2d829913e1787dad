"""The client of `reval`, the service that validates and renders Helm charts."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self

from pydantic import Field

from fnplane_core.charts import RELEASE, Chart, ExtraTypes, PolicyName, Values, host_of
from fnplane_core.clients.base import Client
from fnplane_core.errors import Invalid
from fnplane_core.wire import Integer, Text, Wire
from fnplane_core.workloads import canonical_registry

AUDIENCE = "nvcf-reval"

Object = dict[str, Any]
"""A Kubernetes object, as JSON."""

_PATIENCE: dict[str, Any] = {"deadline": 130, "timeout": 130}
_ERRORS_SHOWN = 20
_Name = Annotated[str, Field(pattern=r"^([a-z0-9]([a-z0-9-]*[a-z0-9])?)?$", max_length=63)]


class ChartAssertion(Wire):
    """The content of an assertion that lets an agent have one chart rendered."""

    helm_chart: str
    """The URL of the chart that may be rendered."""


class Login(Wire):
    """The credentials for one registry, as in Docker's `config.json`."""

    auth: str = Field("", repr=False)
    """Base64 of `user:password`."""


class DockerConfig(Wire):
    """Registry credentials in the format of Docker's `config.json`."""

    auths: dict[str, Login] = Field(default_factory=dict)
    """The credentials, by registry host or URL."""


class Logins(Wire):
    """The registry credentials to try when fetching a chart or checking its images."""

    k8s_secrets: Annotated[list[DockerConfig], Field(max_length=256)] = Field(default_factory=list, alias="k8sSecrets")
    """Docker configurations. Every credential that matches a registry is tried."""

    @classmethod
    def of(cls, by_host: Mapping[str, Iterable[str]]) -> Self:
        each = [DockerConfig(auths={host: Login(auth=it)}) for host, logins in by_host.items() for it in logins]
        return cls.model_validate({"k8sSecrets": each})

    def at(self, host: str) -> list[str]:
        """Return the base64 credentials for a registry host. As in Docker's file, an entry's key may be a URL."""
        entries = (entry for config in self.k8s_secrets for entry in config.auths.items())
        hosts = ((host_of(key), it) for key, it in entries)
        return [it.auth for key, it in hosts if it.auth and canonical_registry(key) == canonical_registry(host)]


class Policy(Wire):
    """A policy to validate a chart against."""

    id: Annotated[Text, Field(max_length=256)] = ""
    """An id that the caller chooses, which is repeated in the policy's result."""
    name: PolicyName
    """The set of rules to apply."""
    allowed_extra_kubernetes_types: ExtraTypes = Field(default_factory=list)
    """Additional Kubernetes object types that the chart may create."""


class Question(Wire):
    """A request to validate or render a Helm chart."""

    helm_chart: Annotated[Text, Field(min_length=1, max_length=2048)]
    """The chart's URL: `https://` and an archive, or `oci://` and a repository."""
    configuration: Values = Field(default_factory=dict)
    """The Helm values to render the chart with."""
    release_name: _Name = RELEASE
    """Used only as the default for `namespace`. The Helm release name is fixed."""
    namespace: _Name = ""
    """The namespace to render the chart for."""
    helm_chart_service_name: Annotated[Text, Field(max_length=253)] = ""
    """The name of the Kubernetes Service that receives calls."""
    helm_chart_service_port: Annotated[Integer, Field(ge=0, le=65535)] = 0
    """The port of that Service."""
    k8s_version: Annotated[Text, Field(max_length=64)] = Field("", alias="k8sVersion")
    """The Kubernetes version that the chart sees in `.Capabilities`."""
    api_versions: Annotated[
        list[Annotated[str, Field(pattern=r"^[A-Za-z0-9_./-]{1,253}$")]], Field(max_length=1000)
    ] = Field(default_factory=list)
    """The API versions that the chart sees in `.Capabilities`."""
    helm_registry_auth_config: Logins = Logins()
    """The credentials for fetching the chart."""
    image_registry_auth_config: Logins = Logins()
    """The credentials for checking the chart's images."""
    api_key: str = Field("", repr=False)
    """An NGC API key, which is sent only to NGC's hosts."""
    validate_images: bool | None = None
    """Whether to check that the chart's images can be pulled. By default, the service's settings decide."""
    validation_policies: Annotated[list[Policy], Field(max_length=16)] = Field(default_factory=list)
    """The policies to check when validating. The chart is valid if it passes any of them."""
    validation_policy: Policy | None = None
    """The policy to check when rendering."""

    @classmethod
    def about(cls, chart: Chart, port: int, logins: Iterable[str]) -> Self:
        types = chart.policy.extra_kubernetes_types
        policy = Policy(id="asked", name=chart.policy.name, allowed_extra_kubernetes_types=types)
        return cls(
            helm_chart=chart.url,
            configuration=chart.configuration,
            helm_chart_service_name=chart.service_name or "",
            helm_chart_service_port=port,
            helm_registry_auth_config=Logins.of({host_of(chart.url): logins}),
            validation_policies=[policy],
            validation_policy=policy,
        )


class PolicyVerdict(Wire):
    """The result of validating a chart against one policy."""

    id: str
    """The policy's id, from the request."""
    valid: bool
    """Whether the chart passes the policy."""
    validation_errors: list[str]
    """The ways in which the chart breaks the policy."""


class Verdict(Wire):
    """The result of validating or rendering a Helm chart."""

    valid: bool
    """Whether the chart is valid."""
    validation_errors: list[str]
    """The reasons why the chart is not valid."""
    validation_policies: list[PolicyVerdict] | None = None
    """The result for each requested policy."""
    registries: list[str] = Field(default_factory=list)
    """The registries of the chart's images."""
    output: list[Object] | None = None
    """The rendered Kubernetes objects, in the response to a render request."""

    def require_valid(self) -> Self:
        """Return this response if the chart is valid. Otherwise raise `Invalid` with its first errors."""
        if self.valid:
            return self
        more = len(self.validation_errors) - _ERRORS_SHOWN
        errors = self.validation_errors[:_ERRORS_SHOWN] + ([f"And {more} more."] if more > 0 else [])
        raise Invalid(f"The chart is not valid. {' '.join(errors)}")


class RevalClient(Client):
    service = "reval"

    async def validate(self, question: Question) -> Verdict:
        return await self._ask(Verdict, "POST", "/v1/validate", question, **_PATIENCE)

    async def render(
        self,
        chart: Chart,
        *,
        port: int,
        logins: Iterable[str],
        namespace: str,
        values: Values | None = None,
        k8s_version: str = "",
        api_versions: Iterable[str] = (),
    ) -> list[Object]:
        """Render a chart into the Kubernetes objects of one instance.

        `values` override the user's values. Raises `Invalid` if the chart breaks a rule.
        """
        question = Question.about(chart, port, logins).changed(
            configuration=chart.configuration | (values or {}),
            namespace=namespace,
            k8s_version=k8s_version,
            api_versions=list(api_versions),
            validate_images=False,  # The images were checked at deployment, and the kubelet is about to pull them.
        )
        return (await self._ask(Verdict, "POST", "/v1/render", question, **_PATIENCE)).require_valid().output or []
