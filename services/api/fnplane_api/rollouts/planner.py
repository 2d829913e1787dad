"""Turns a request into a plan: it finds the version to roll out, checks that it can run, and plans the steps."""

from dataclasses import dataclass, field, replace
from uuid import UUID

from fnplane_api.deployments import admission
from fnplane_api.functions.service import admit_version
from fnplane_api.rollouts import goal as goals
from fnplane_api.rollouts.goal import RolloutGoal
from fnplane_api.rollouts.model import Rollout
from fnplane_api.rollouts.observer import FunctionObserver
from fnplane_api.rollouts.plan import plan_rollout, predecessor
from fnplane_api.rollouts.state import (
    NEW_VERSION_ID,
    FunctionState,
    VersionSettings,
    canonical_specs,
    differing_fields,
    differing_spec_fields,
)
from fnplane_api.rollouts.steps import SetTraffic, Step, UpdateSettings, WaitDrained, WaitHealthy
from fnplane_api.rollouts.undo import plan_undeploy, plan_undo
from fnplane_api.secrets.model import SecretsPlan
from fnplane_api.secrets.service import FunctionSecrets
from fnplane_api.versions.rollout_state import RolloutStage
from fnplane_api.versions.store import FunctionVersion
from fnplane_contracts.api.deployments import NewGpuSpec
from fnplane_contracts.api.functions import FunctionDefinition
from fnplane_contracts.api.rollouts import NewRollout, RolloutAction, RolloutOptions
from fnplane_contracts.definitions import as_secret_data
from fnplane_contracts.errors import Invalid, NotFound
from fnplane_contracts.scopes import Scope
from fnplane_contracts.secrets import SecretData
from fnplane_contracts.workloads import find_instance_type
from fnplane_core.identity import Principal


@dataclass(frozen=True)
class Plan:
    """The steps for a request, with what they were planned from."""

    function: FunctionState
    steps: list[Step]
    goal: RolloutGoal | None = None
    changes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    secrets: SecretData = field(default_factory=dict, repr=False)
    """The secrets of the version to deploy."""

    @property
    def is_new_version(self) -> bool:
        return self.goal is not None and self.goal.version.id == NEW_VERSION_ID

    @property
    def version_id(self) -> UUID | None:
        """The id of the existing version that is rolled out, if there is one."""
        return self.goal.version.id if self.goal and not self.is_new_version else None


@dataclass(frozen=True)
class RolloutPlanner:
    """Plans rollouts. It only reads."""

    observer: FunctionObserver
    secrets: FunctionSecrets

    async def plan(
        self, caller: Principal, request: NewRollout, versions: list[FunctionVersion], running: Rollout | None
    ) -> Plan:
        """Plan a request for the function that has `versions`, and the rollout `running` in progress.

        The steps use only spare GPUs. With `replace`, the reconciler plans anew if there are too few.
        """
        if request.version_id and request.version_id not in {version.id for version in versions}:
            raise NotFound(f"Function {request.function_id} has no version {request.version_id}.")
        if request.action is RolloutAction.UNDEPLOY:
            return await self._undeploy(versions, running)
        if request.action is RolloutAction.ROLLBACK:
            return await self._rollback(request, versions, running)
        plan = await (self._deploy_definition if request.function else self._deploy_version)(caller, request, versions)
        if plan.version_id and any(isinstance(step, UpdateSettings) for step in plan.steps):
            caller.require(Scope.UPDATE_FUNCTION)
        if plan.version_id and not plan.steps and await self.observer.has_outdated_instances(plan.version_id):
            warning = "Some instances still run with a secret's old value. `fnplane status` shows their replacement."
            return replace(plan, warnings=[*plan.warnings, warning])
        return plan

    async def with_capacity_estimate(self, account: str, plan: Plan, options: RolloutOptions) -> Plan:
        """Return a plan for a dry run. If GPUs are short, it has a warning or, with `replace`, the steps for that.

        The free room is only an estimate. It ignores quotas, reservations and the choice of clusters.
        """
        needed = max((step.needed for step in plan.steps if isinstance(step, WaitHealthy)), default=0)
        if plan.goal is None or (needed := needed - plan.goal.version.instances) <= 0:
            return plan
        room = 0
        for cluster in await self.observer.icms.clusters_open_to(account):
            for spec in plan.goal.specs:
                if offered := find_instance_type(cluster.gpus, spec.gpu, spec.instance_type):
                    room += cluster.gpu_usage[offered[0].name]["available"] // offered[1].gpu_count
        if room >= needed:
            return plan
        if options.replace:
            return replace(plan, steps=plan_rollout(plan.function, plan.goal, options))
        warning = f"GPUs are short: there is room for {room} more instances, and this needs {needed}. See --replace."
        return replace(plan, warnings=[*plan.warnings, warning])

    async def _secrets_for(
        self, request: NewRollout, versions: list[FunctionVersion], same_code: list[FunctionVersion]
    ) -> tuple[SecretsPlan, list[str]]:
        """Return the secrets of the version that a request defines, and a warning for each value that is ignored."""
        assert request.function
        listed = [*request.function.needed_secrets, *(request.keep_secrets or ())]
        secrets = await self.secrets.plan(versions, as_secret_data(request.function.secrets or []), listed, same_code)
        if secrets.missing:
            raise Invalid(f"secrets: the function has no secret {min(secrets.missing)} yet, so its value is required.")
        return secrets, [
            f"The given value of {name} was replaced earlier, so the function keeps its current one. "
            "Only `fnplane secret set` brings an old value back."
            for name in secrets.ignored
        ]

    async def _deploy_definition(self, caller: Principal, request: NewRollout, versions: list[FunctionVersion]) -> Plan:
        assert request.function
        caller.require(Scope.REGISTER_FUNCTION)
        definition = request.function.to_definition()
        immutable = goals.immutable_part(definition)
        same_code = [it for it in versions if not differing_fields(goals.immutable_part(it.definition), immutable)]
        planned, warnings = await self._secrets_for(request, versions, same_code)
        secrets, identical = planned.values, planned.identical
        function = await self.observer.function(versions, identical)
        specs = canonical_specs(request.deployment_specifications or []) or goals.default_specs(function)
        goal = goals.goal_for_deploy(function, identical, VersionSettings.of(definition), specs)
        if goal.version.id == NEW_VERSION_ID:
            registered = VersionSettings.of(admit_version(caller, definition, versions))
            goal = replace(goal, version=replace(goal.version, settings=registered))
        plan = await self._deploy(caller.account, request, function, goal, definition, versions)
        stable = next((it for it in versions if function.stable and it.id == function.stable.id), None)
        changes_secrets = stable and stable.id not in identical and await self.secrets.values_of(stable) != secrets
        changes = [*plan.changes, "secrets"] if changes_secrets else plan.changes
        return replace(plan, changes=changes, warnings=warnings, secrets=secrets)

    async def _deploy_version(self, caller: Principal, request: NewRollout, versions: list[FunctionVersion]) -> Plan:
        (record,) = (version for version in versions if version.id == request.version_id)
        await self.secrets.require_needed_secrets(record, versions)
        function = await self.observer.function(versions, [record.id])
        version = function.versions[record.id]
        specs = canonical_specs(request.deployment_specifications or []) or goals.default_specs(function, version)
        if version.is_deployed and not goals.can_run_with(version, specs):
            fields = ", ".join(differing_spec_fields(version.specs, specs))
            raise Invalid(f"Version {version.id} is deployed, and a change of {fields} needs a new version.")
        goal = RolloutGoal(version, version.settings, specs, RolloutStage.ARRIVING)
        return await self._deploy(caller.account, request, function, goal, record.definition, versions)

    async def _deploy(
        self,
        account: str,
        request: NewRollout,
        function: FunctionState,
        goal: RolloutGoal,
        definition: FunctionDefinition,
        versions: list[FunctionVersion],
    ) -> Plan:
        steps = plan_rollout(function, goal, request.options.changed(replace=False))
        if not goal.version.is_deployed:
            admission.require_runnable(definition)
            clusters = await self.observer.icms.clusters_open_to(account)
            for index, spec in enumerate(map(NewGpuSpec.from_request, goal.specs)):
                admission.admit(f"deploymentSpecifications[{index}]", spec, definition, clusters)
        if not (stable := function.stable):
            return Plan(function, steps, goal)
        (serving,) = (version.definition for version in versions if version.id == stable.id)
        changes = goals.changed_fields(serving, definition) + differing_spec_fields(stable.intended_specs, goal.specs)
        return Plan(function, steps, goal, changes if steps else [])

    async def _undeploy(self, versions: list[FunctionVersion], running: Rollout | None) -> Plan:
        function = await self.observer.function(versions)
        steps = plan_undeploy(function)
        # The rollout that this one takes over from may be waiting for instances whose deployment is already gone.
        if running and running.steps and isinstance(wait := running.steps[0], WaitDrained):
            drain = WaitDrained(running.resolve(wait.version))
            steps = [*(step for step in steps if step != drain), drain]
        return Plan(function, steps)

    async def _rollback(self, request: NewRollout, versions: list[FunctionVersion], running: Rollout | None) -> Plan:
        involved = [running.version_id, *running.before.versions] if running else []
        function = await self.observer.function(versions, [request.version_id, *involved])
        if running and not request.version_id and running.action is not RolloutAction.UNDEPLOY:
            if running.goal is None:  # It is already restoring what served before.
                return Plan(function, running.steps)
            is_deploy = running.action is RolloutAction.DEPLOY
            if is_deploy and running.can_be_undone and not predecessor(running.before, running.target):
                return Plan(function, plan_undo(running.before, function, running.target))
        # A repeated rollback has the same goal as the one in progress.
        returning_to = running.version_id if running and running.action is RolloutAction.ROLLBACK else None
        goal = goals.goal_for_rollback(function, request.version_id or returning_to)
        if isinstance(goal, RolloutGoal):
            (record,) = (version for version in versions if version.id == goal.version.id)
            await self.secrets.require_needed_secrets(record, versions)
            return Plan(function, plan_rollout(function, goal, request.options.changed(replace=False)), goal)
        if request.keep_warm:
            raise Invalid("--keep-warm has nothing to keep: this rollback only restores the split before.")
        return Plan(function, [SetTraffic(goal)])
