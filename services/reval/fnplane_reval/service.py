"""Validates a chart: fetches it, renders it, and checks its objects against each policy."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import islice

from prometheus_client import CollectorRegistry, Counter

from fnplane_core.charts import PolicyName
from fnplane_core.clients.reval import Policy, PolicyVerdict, Question, Verdict
from fnplane_core.errors import Invalid, Overloaded, TimedOut
from fnplane_core.outbound import Outbound
from fnplane_core.workloads import registry_of
from fnplane_reval import rendering, rewrites, rules, sources
from fnplane_reval.faults import BadChart
from fnplane_reval.helm import find_helm
from fnplane_reval.objects import Decoded, images_in
from fnplane_reval.settings import ChartSettings
from fnplane_reval.web import Web

_DEFAULT = Policy(name=PolicyName.DEFAULT)
_DEADLINE_SECONDS = 120
_MOST_UNDER_WAY = 32
_MOST_FAULTS = 200
_MOST_REGISTRIES = 32


class Reviews:
    """Validates and renders charts, with limits on how many are in progress and how long each may take."""

    def __init__(self, settings: ChartSettings, metrics: CollectorRegistry) -> None:
        self._settings = settings
        self._outbound = Outbound(settings.allowed_hosts, ", on the control plane")
        self._slots = asyncio.Semaphore(settings.max_charts_at_once)
        self._under_way = 0
        self._invalid = Counter("nvcf_reval_invalid_chart", "Charts found invalid", ["method"], registry=metrics)

    async def validate(self, question: Question) -> Verdict:
        """Check a chart against each requested policy, or the default one. It is valid if it passes any of them."""
        policies = question.validation_policies
        if not all(policy.id for policy in policies):
            raise Invalid("validationPolicies: each needs an id.")
        objects, faults = await self._review(question, policies or [_DEFAULT])
        each = [
            PolicyVerdict(id=policy.id, valid=not found, validation_errors=found)
            for policy, found in zip(policies, faults, strict=False)
        ]
        return self._verdict("validate", objects, faults).changed(validation_policies=each or None)

    async def render(self, question: Question) -> Verdict:
        """Check a chart against one policy and, if it is valid, return its objects with that policy's rewrites."""
        policy, settings = question.validation_policy or _DEFAULT, self._settings
        objects, faults = await self._review(question, [policy])
        verdict = self._verdict("render", objects, faults)
        if verdict.valid and policy.name is PolicyName.DEFAULT:
            for workload in (it for it in objects if it.pod):
                rewrites.confine(workload)
            if settings.sanitize_chart_metadata:
                rewrites.sanitize(objects, settings.preserved_chart_labels, settings.preserved_chart_annotations)
        return verdict.changed(output=[it.raw for it in objects] if verdict.valid else [])

    def _verdict(self, method: str, objects: list[Decoded], faults: list[list[str]]) -> Verdict:
        valid = not all(faults)
        self._invalid.labels(method).inc(not valid)
        registries = sorted({registry_of(image)[:256] for it in objects for image in images_in(it.raw) if image})
        errors = [] if valid else sorted(set().union(*faults))
        return Verdict(valid=valid, validation_errors=errors, registries=registries[:_MOST_REGISTRIES])

    async def _review(self, question: Question, policies: list[Policy]) -> tuple[list[Decoded], list[list[str]]]:
        """Fetch and render a chart, and return its objects and each policy's errors.

        The objects are checked as the chart rendered them, because no rewrite fixes or breaks a rule.
        """
        helm = find_helm()
        async with self._admitted() as web:
            try:
                rendering.kubernetes_version(question.k8s_version)
                archive = await sources.fetch_chart(web, question, self._settings.max_chart_bytes)
                async with self._slots:
                    rendered = await rendering.render(helm, archive, question, self._settings)
                    objects = await asyncio.to_thread(list, map(Decoded.of, rendered))
            except BadChart as error:
                return [], [error.faults for _ in policies]
            return objects, [await self._judge(web, objects, question, policy) for policy in policies]

    async def _judge(self, web: Web, objects: list[Decoded], question: Question, policy: Policy) -> list[str]:
        faults, extra_rules = rules.unsupported_types(objects, policy), self._settings.extra_chart_rules
        if faults or policy.name is PolicyName.UNRESTRICTED:
            return faults
        faults = await asyncio.to_thread(list, islice(rules.object_faults(objects, extra_rules), _MOST_FAULTS))
        if (name := question.helm_chart_service_name) and (port := question.helm_chart_service_port):
            faults += rules.entry_faults(objects, name, port, waived=bool(policy.allowed_extra_kubernetes_types))
        if 20 in extra_rules if question.validate_images is None else question.validate_images:
            faults += await _image_faults(web, objects, question)
        return sorted(faults)

    @asynccontextmanager
    async def _admitted(self) -> AsyncIterator[Web]:
        """Admit one request under the overall timeout, and yield its fetcher.

        Raise Overloaded if too many are running.
        """
        from fnplane_core.outbound_http import guarded_client

        if self._under_way >= _MOST_UNDER_WAY:
            raise Overloaded(f"{_MOST_UNDER_WAY} charts are being reviewed already.", retry_after=5)
        self._under_way += 1
        try:
            async with asyncio.timeout(_DEADLINE_SECONDS), guarded_client(self._outbound) as http:
                yield Web(http, self._settings.plain_http_registries)
        except TimeoutError:
            raise TimedOut(f"The chart could not be reviewed in {_DEADLINE_SECONDS} s.") from None
        finally:
            self._under_way -= 1


async def _image_faults(web: Web, objects: list[Decoded], question: Question) -> list[str]:
    """Return an error for each container whose image cannot be pulled."""
    images = {
        f"{it.title}: {it.pod_field}.{field}.image": container.image
        for it in objects
        for field, container in (it.pod.spec.every_container() if it.pod else ())
        if container.image
    }
    missing = await sources.missing_images(web, question, images.values())
    faults = (f"{at} {it[:256]} cannot be pulled: {missing[it]}" for at, it in images.items() if it in missing)
    return list(islice(faults, _MOST_FAULTS))
