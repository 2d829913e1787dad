"""The client of `reval`, and NVCF's shapes for validating and rendering a chart."""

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
    """It lets an agent have this one chart rendered."""

    helm_chart: str


class Login(Wire):
    auth: str = Field("", repr=False)
    """Base64 of `user:password`."""


class DockerConfig(Wire):
    auths: dict[str, Login] = Field(default_factory=dict)


class Logins(Wire):
    k8s_secrets: Annotated[list[DockerConfig], Field(max_length=256)] = Field(default_factory=list, alias="k8sSecrets")

    @classmethod
    def of(cls, by_host: Mapping[str, Iterable[str]]) -> Self:
        each = [DockerConfig(auths={host: Login(auth=it)}) for host, logins in by_host.items() for it in logins]
        return cls.model_validate({"k8sSecrets": each})

    def at(self, host: str) -> list[str]:
        """A key may be a URL, as in Docker's own file."""
        entries = (entry for config in self.k8s_secrets for entry in config.auths.items())
        hosts = ((host_of(key), it) for key, it in entries)
        return [it.auth for key, it in hosts if it.auth and canonical_registry(key) == canonical_registry(host)]


class Policy(Wire):
    id: Annotated[Text, Field(max_length=256)] = ""
    name: PolicyName
    allowed_extra_kubernetes_types: ExtraTypes = Field(default_factory=list)


class Question(Wire):
    helm_chart: Annotated[Text, Field(min_length=1, max_length=2048)]
    configuration: Values = Field(default_factory=dict)
    release_name: _Name = RELEASE
    """Only the default for `namespace`."""
    namespace: _Name = ""
    helm_chart_service_name: Annotated[Text, Field(max_length=253)] = ""
    helm_chart_service_port: Annotated[Integer, Field(ge=0, le=65535)] = 0
    k8s_version: Annotated[Text, Field(max_length=64)] = Field("", alias="k8sVersion")
    api_versions: Annotated[
        list[Annotated[str, Field(pattern=r"^[A-Za-z0-9_./-]{1,253}$")]], Field(max_length=1000)
    ] = Field(default_factory=list)
    helm_registry_auth_config: Logins = Logins()
    image_registry_auth_config: Logins = Logins()
    api_key: str = Field("", repr=False)
    validate_images: bool | None = None
    validation_policies: Annotated[list[Policy], Field(max_length=16)] = Field(default_factory=list)
    """For validating."""
    validation_policy: Policy | None = None
    """For rendering."""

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
    id: str
    valid: bool
    validation_errors: list[str]


class Verdict(Wire):
    valid: bool
    validation_errors: list[str]
    validation_policies: list[PolicyVerdict] | None = None
    registries: list[str] = Field(default_factory=list)
    """Those that the chart's images name."""
    output: list[Object] | None = None

    def require_valid(self) -> Self:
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
        """One instance's objects. `values` outrank the user's. Raises `Invalid` for a chart that breaks a rule."""
        question = Question.about(chart, port, logins).changed(
            configuration=chart.configuration | (values or {}),
            namespace=namespace,
            k8s_version=k8s_version,
            api_versions=list(api_versions),
            validate_images=False,  # That was done at deployment, and the kubelet is about to find out for itself.
        )
        return (await self._ask(Verdict, "POST", "/v1/render", question, **_PATIENCE)).require_valid().output or []
