"""What the agent does for a pod that runs a bundle: it creates the pod, and reports the progress of its install."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace

from fnplane_agent.bundles.install_log import InstallLog
from fnplane_agent.bundles.progress import StepProgress
from fnplane_agent.logs.masking import SecretMasker
from fnplane_agent.runtimes.kubernetes.pods.container_log import ContainerLog
from fnplane_agent.runtimes.kubernetes.specs.plan import InstancePlan
from fnplane_contracts.agents import RuntimeEvent
from fnplane_contracts.errors import Invalid
from fnplane_kube.client import KubernetesClient, Manifest
from fnplane_kube.objects import Pod

RecordEvent = Callable[[RuntimeEvent], None]


async def create_pod(
    kubernetes: KubernetesClient, plan: InstancePlan, build: Callable[[InstancePlan], Manifest], record: RecordEvent
) -> Pod:
    """Create the pod that `build` makes from a plan, without the node's cache of bundles if the cluster refuses that.

    The `baseline` Pod Security Standard, which some distributions enforce by default, allows no `hostPath` volume.
    """
    try:
        return Pod.model_validate(await kubernetes.apply(build(plan)))
    except Invalid as refusal:
        if plan.bundle_cache_dir is None:
            raise
        pod = Pod.model_validate(await kubernetes.apply(build(replace(plan, bundle_cache_dir=None))))
        message = f"The cluster refuses the node's cache, so each instance downloads and installs its bundle. {refusal}"
        StepProgress(record).announce("NotCached", message)
        return pod


class InstallProgress:
    """Turns the log of a pod's installer into the instance's events. A cached environment causes none."""

    def __init__(self, log: ContainerLog, masker: SecretMasker, record: RecordEvent, *, adopted: bool) -> None:
        self._log = log
        self._masker = masker
        self._record = record
        self._is_reported = adopted and log.has_ended
        self._started = asyncio.Event()

    @property
    def has_failed(self) -> bool:
        return bool(self._log.started_state and self._log.started_state.exit_code)

    def check_started(self) -> None:
        """Begin following the installer's log if its container has started."""
        if self._log.started_state and not self._is_reported:
            self._started.set()

    async def run(self) -> None:
        await self._started.wait()
        install = None
        async with aclosing(self._log.follow("")) as lines:
            async for line in lines:
                install = install or InstallLog(self._masker, self._record)
                install.add(f"{line.text}\n".encode())
        if install and (state := self._log.started_state) and not state.exit_code:
            install.finish(0)
