"""The client of `reval`, the service that validates and renders Helm charts, and resolves images' tags."""

from collections.abc import Iterable
from typing import Any

from fnplane_contracts.chart_validation import ChartValidationRequest, ChartValidationResponse, RenderedObject
from fnplane_contracts.charts import Chart, Values
from fnplane_contracts.images import TagLookup, TagLookupResult
from fnplane_core.clients.base import ServiceClient

_TIMEOUTS: dict[str, Any] = {"deadline": 130, "timeout": 130}


class RevalClient(ServiceClient):
    """The client of `reval`, the service that validates and renders Helm charts, and resolves images' tags."""

    service = "reval"

    async def validate(self, request: ChartValidationRequest) -> ChartValidationResponse:
        return await self._request_model(ChartValidationResponse, "POST", "/v1/validate", request, **_TIMEOUTS)

    async def look_up_tag(self, request: TagLookup) -> TagLookupResult:
        return await self._request_model(TagLookupResult, "POST", "/v1/resolve", request)

    async def render(
        self,
        chart: Chart,
        *,
        port: int,
        credentials: Iterable[str],
        namespace: str,
        values: Values | None = None,
        k8s_version: str = "",
        api_versions: Iterable[str] = (),
    ) -> list[RenderedObject]:
        """Ask the `reval` service to render a Helm chart into the Kubernetes objects of one instance.

        Each top-level key of `values` replaces that key in the Helm values that the user configured. `reval` also
        checks the chart, and this method raises `Invalid` if the chart breaks one of `reval`'s rules.
        """
        request = ChartValidationRequest.for_chart(chart, port, credentials).changed(
            configuration=chart.configuration | (values or {}),
            namespace=namespace,
            k8s_version=k8s_version,
            api_versions=list(api_versions),
            validate_images=False,  # The images were checked at deployment, and the kubelet is about to pull them.
        )
        response = await self._request_model(ChartValidationResponse, "POST", "/v1/render", request, **_TIMEOUTS)
        return response.require_valid().output or []
