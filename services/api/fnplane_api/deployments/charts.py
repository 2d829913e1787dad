"""Validates a function's Helm chart at deployment, because the chart's values are not known before then."""

from dataclasses import dataclass

from fnplane_api.registries.secret_sync import RegistrySecrets
from fnplane_api.versions.store import FunctionVersion
from fnplane_contracts.api.deployments import GpuSpec
from fnplane_contracts.api.functions import DEFAULT_PORT
from fnplane_contracts.charts import Chart, host_of
from fnplane_contracts.errors import Invalid
from fnplane_contracts.workloads import canonical_registry
from fnplane_core.service.chart_admission import ChartAdmission


@dataclass(frozen=True)
class ChartDeployAdmission:
    admission: ChartAdmission
    credentials: RegistrySecrets

    async def admit(self, version: FunctionVersion, specs: list[GpuSpec]) -> list[GpuSpec]:
        """Validate the chart with each specification's values, and add the chart's image registries to each one."""
        definition, account = version.definition, version.account
        if not (url := definition.helm_chart):
            return specs
        await self.credentials.publish(account, canonical_registry(host_of(url)))
        admitted: dict[str, Chart] = {}  # Specifications often have the same values, so validate each set once.
        result, port = [], definition.inference_port or DEFAULT_PORT
        for n, spec in enumerate(specs):
            chart = spec.chart(url, definition.helm_chart_service_name)
            if (key := chart.model_dump_json()) not in admitted:
                try:
                    admitted[key] = await self.admission.admit(account, chart, port)
                except Invalid as error:
                    raise Invalid(f"deploymentSpecifications[{n}]: {error}") from None
            result.append(spec.changed(image_registries=admitted[key].registries))
        return result
