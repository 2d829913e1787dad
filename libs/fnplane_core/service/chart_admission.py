"""Validates a Helm chart for `api` and `tasks`, using the account's registry credentials."""

from dataclasses import dataclass

from fnplane_contracts.chart_validation import ChartValidationRequest, RegistryAuthConfig
from fnplane_contracts.charts import Chart, Values, host_of
from fnplane_contracts.workloads import chart_secrets_path, pull_secrets_path
from fnplane_core.clients.ess import EssClient
from fnplane_core.clients.reval import RevalClient


@dataclass(frozen=True)
class ChartAdmission:
    """Validates a Helm chart with an account's registry credentials.

    It reads the credentials from `ess`, the secrets service, and passes them to `reval`, the chart validation service.
    """

    reval: RevalClient
    ess: EssClient

    async def admit(self, account: str, chart: Chart, port: int = 0, values: Values | None = None) -> Chart:
        """Validate a Helm chart, and return a copy of `chart` that lists the registries of the chart's images.

        `values` holds extra Helm values that are used only for this validation. Each of its top-level keys overrides
        the user's value for that key. If the chart is not valid, raise `Invalid` with the validation errors.
        """
        request = ChartValidationRequest.for_chart(
            chart, port, await self.ess.read_values(chart_secrets_path(account, host_of(chart.url)))
        )
        request = request.changed(configuration=chart.configuration | (values or {}))
        result = await self.reval.validate(request)
        if not result.valid:  # Retry with image credentials, as the images' registries are only known now.
            credentials = {
                registry: await self.ess.read_values(pull_secrets_path(account, registry))
                for registry in result.registries
            }
            if any(credentials.values()):
                result = await self.reval.validate(
                    request.changed(image_registry_auth_config=RegistryAuthConfig.of(credentials))
                )
        return chart.changed(registries=result.require_valid().registries)
