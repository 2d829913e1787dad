"""Validates a chart: fetches it, renders it, and checks its objects against each policy."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import islice

from prometheus_client import CollectorRegistry, Counter

from fnplane_contracts.chart_validation import (
    ChartValidationRequest,
    ChartValidationResponse,
    PolicyResult,
    ValidationPolicy,
)
from fnplane_contracts.charts import ChartPolicyName
from fnplane_contracts.errors import Invalid, Overloaded, TimedOut
from fnplane_contracts.workloads import registry_of
from fnplane_core.net.egress import EgressGuard
from fnplane_reval import rendering, rewrites, rules, sources
from fnplane_reval.errors import InvalidChart
from fnplane_reval.fetcher import Fetcher
from fnplane_reval.helm import find_helm
from fnplane_reval.objects import DecodedObject, images_in
from fnplane_reval.settings import ChartSettings

_DEFAULT_POLICY = ValidationPolicy(name=ChartPolicyName.DEFAULT)
_TIMEOUT_SECONDS = 120
_MAX_IN_FLIGHT = 32
_MAX_ERRORS = 200
_MAX_REGISTRIES = 32
_IMAGE_RULE = 20
"""The number of the optional validation rule that every image in a chart must be pullable.

The `extra_chart_rules` setting enables optional rules by their numbers.
"""


class ChartValidator:
    """Validates and renders charts, with limits on how many are in progress and how long each may take."""

    def __init__(self, settings: ChartSettings, metrics: CollectorRegistry) -> None:
        self._settings = settings
        self._egress_guard = EgressGuard(settings.allowed_hosts, ", on the control plane")
        self._render_slots = asyncio.Semaphore(settings.max_charts_at_once)
        self._in_flight = 0
        self._invalid_charts = Counter(
            "nvcf_reval_invalid_chart", "Charts found invalid, by validate or render", ["method"], registry=metrics
        )

    async def validate(self, request: ChartValidationRequest) -> ChartValidationResponse:
        """Check a chart against each requested policy (a set of validation rules), or else the default policy.

        The chart is valid if it passes at least one of the policies.
        """
        policies = request.validation_policies
        if not all(policy.id for policy in policies):
            raise Invalid("validationPolicies: each needs an id.")
        objects, errors = await self._render_and_check(request, policies or [_DEFAULT_POLICY])
        results = [
            PolicyResult(id=policy.id, valid=not policy_errors, validation_errors=policy_errors)
            for policy, policy_errors in zip(policies, errors, strict=False)
        ]
        response = await self._build_response("validate", objects, errors)
        return response.changed(validation_policies=results or None)

    async def render(self, request: ChartValidationRequest) -> ChartValidationResponse:
        """Check a chart against one validation policy and, if it is valid, return its Kubernetes objects.

        The objects include any changes that the policy makes before deployment.
        """
        policy, settings = request.validation_policy or _DEFAULT_POLICY, self._settings
        objects, errors = await self._render_and_check(request, [policy])
        response = await self._build_response("render", objects, errors)
        if response.valid and policy.name is ChartPolicyName.DEFAULT:
            for workload in (obj for obj in objects if obj.pod):
                rewrites.confine_pod(workload)
            if settings.sanitize_chart_metadata:
                rewrites.sanitize_metadata(
                    objects, settings.preserved_chart_labels, settings.preserved_chart_annotations
                )
        return response.changed(output=[obj.raw for obj in objects] if response.valid else [])

    async def _build_response(
        self, method: str, objects: list[DecodedObject], errors_by_policy: list[list[str]]
    ) -> ChartValidationResponse:
        valid = not all(errors_by_policy)
        self._invalid_charts.labels(method).inc(not valid)
        found = (registry_of(image)[:256] for obj in objects for image in images_in(obj.raw) if image)
        registries = sorted(await asyncio.to_thread(set, found))
        errors = [] if valid else sorted(set().union(*errors_by_policy))
        return ChartValidationResponse(valid=valid, validation_errors=errors, registries=registries[:_MAX_REGISTRIES])

    async def _render_and_check(
        self, request: ChartValidationRequest, policies: list[ValidationPolicy]
    ) -> tuple[list[DecodedObject], list[list[str]]]:
        """Fetch and render a chart, and check its Kubernetes objects against each of `policies`.

        Return the objects, and one list of errors for each policy. A policy can also rewrite the objects before they
        are deployed, but this method checks and returns them as rendered. That is enough, because no rewrite affects
        whether a rule passes.
        """
        helm = find_helm()
        async with self._admit_request() as fetcher:
            try:
                rendering.kubernetes_version(request.k8s_version)
                archive = await sources.fetch_chart(fetcher, request, self._settings.max_chart_bytes)
                async with self._render_slots:
                    rendered = await rendering.render(helm, archive, request, self._settings)
                    objects = await asyncio.to_thread(list, map(DecodedObject.of, rendered))
            except InvalidChart as error:
                return [], [error.errors for _ in policies]
            return objects, [await self._check_policy(fetcher, objects, request, policy) for policy in policies]

    async def _check_policy(
        self, fetcher: Fetcher, objects: list[DecodedObject], request: ChartValidationRequest, policy: ValidationPolicy
    ) -> list[str]:
        errors, extra_rules = rules.unsupported_types(objects, policy), self._settings.extra_chart_rules
        if errors or policy.name is ChartPolicyName.UNRESTRICTED:
            return errors
        errors = await asyncio.to_thread(list, islice(rules.object_errors(objects, extra_rules), _MAX_ERRORS))
        if (name := request.helm_chart_service_name) and (port := request.helm_chart_service_port):
            errors += rules.entry_service_errors(
                objects, name, port, waived=bool(policy.allowed_extra_kubernetes_types)
            )
        if _IMAGE_RULE in extra_rules if request.validate_images is None else request.validate_images:
            errors += await _image_errors(fetcher, objects, request)
        return sorted(errors)

    @asynccontextmanager
    async def _admit_request(self) -> AsyncIterator[Fetcher]:
        """Run one request under the overall timeout, and yield the HTTP client that fetches its chart.

        Raise Overloaded if too many requests are already in progress.
        """
        from fnplane_core.net.egress_http import guarded_client

        if self._in_flight >= _MAX_IN_FLIGHT:
            raise Overloaded(f"{_MAX_IN_FLIGHT} charts are being validated already.", retry_after=5)
        self._in_flight += 1
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS), guarded_client(self._egress_guard) as http:
                yield Fetcher(http, self._settings.plain_http_registries)
        except TimeoutError:
            raise TimedOut(f"The chart could not be validated in {_TIMEOUT_SECONDS} s.") from None
        finally:
            self._in_flight -= 1


async def _image_errors(fetcher: Fetcher, objects: list[DecodedObject], request: ChartValidationRequest) -> list[str]:
    """Return an error for each container whose image cannot be pulled."""
    images = {
        f"{obj.title}: {obj.pod_field}.{field}.image": container.image
        for obj in objects
        for field, container in (obj.pod.spec.all_containers() if obj.pod else ())
        if container.image
    }
    missing = await sources.missing_images(fetcher, request, images.values())
    errors = (
        f"{location} {image[:256]} cannot be pulled: {missing[image]}"
        for location, image in images.items()
        if image in missing
    )
    return list(islice(errors, _MAX_ERRORS))
