"""Validates a Helm chart for `api` and `tasks`, using the account's registry credentials."""

from dataclasses import dataclass

from fnplane_core.charts import Chart, Values, host_of
from fnplane_core.clients.ess import EssClient
from fnplane_core.clients.reval import Logins, Question, RevalClient
from fnplane_core.errors import NotFound
from fnplane_core.workloads import chart_secrets_path, pull_secrets_path


@dataclass(frozen=True)
class ChartAdmission:
    """Reads an account's registry credentials from `ess`, and has `reval` validate a chart with them."""

    reval: RevalClient
    ess: EssClient

    async def admit(self, account: str, chart: Chart, port: int = 0, values: Values | None = None) -> Chart:
        """Validate a chart, and return it with the registries of its images filled in.

        `values` override the chart's configuration. Raises `Invalid` with the validation errors.
        """
        question = Question.about(chart, port, await self._logins(chart_secrets_path(account, host_of(chart.url))))
        question = question.changed(configuration=chart.configuration | (values or {}))
        verdict = await self.reval.validate(question)
        if not verdict.valid:  # Retry with image credentials, as the images' registries are only known now.
            logins = {it: await self._logins(pull_secrets_path(account, it)) for it in verdict.registries}
            if any(logins.values()):
                verdict = await self.reval.validate(question.changed(image_registry_auth_config=Logins.of(logins)))
        return chart.changed(registries=verdict.require_valid().registries)

    async def _logins(self, path: str) -> list[str]:
        try:
            return [str(it) for it in (await self.ess.read(path)).data.values()]
        except NotFound:
            return []
