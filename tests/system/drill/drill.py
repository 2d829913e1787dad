"""Runs one fault-injection test.

It sends requests continuously while it injects faults. It then waits for recovery, and reads the final state.
"""

import random
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

from tests.support.cgroups import cpu_quota
from tests.support.credentials import owner_headers
from tests.support.plane import ok
from tests.support.servers.process import run_in_parallel
from tests.support.tasks import TASKS
from tests.support.waiting import DEADLINE, until
from tests.system.drill import audit, checker
from tests.system.drill.callers import Callers, JournalReader
from tests.system.drill.clients import Clients
from tests.system.drill.history import Action, Fault, FetchedResult, History, Kind
from tests.system.drill.plan import Step
from tests.system.drill.workloads import HTTP, WORKLOADS
from tests.system.drill.writers import Writers

_RECOVERY_SECONDS = 2 * DEADLINE  # The slowest repair, which frees a claim that has no record, takes up to 90 s.
_PATH_NEEDING_ROLE = {
    "api": "/v2/nvcf/functions",
    "cassandra": "/v2/nvcf/functions",
    "apikeys": "/v1/keys",
    "icms": audit.CLUSTERS_PATH,
}

_WANTED = Counter({workload.name: workload.instances for workload in WORKLOADS})

until_recovered = partial(until, within=_RECOVERY_SECONDS, every=0.2)


class Drill:
    """One fault-injection run on `site`, a `DrillDeployment` that is already running.

    The constructor registers the test functions, but neither deploys nor calls them. `with drill.under_load()` does
    both. Call `inject()` inside that block, and `audit()` after it. `clear()` then frees the site for another run.
    """

    def __init__(self, site, seed):
        self.site = site
        doors = tuple(frontend.name for frontend in site.parts["invocation"])
        self.history = History(doors, {it.name: it.limit for it in WORKLOADS}, site.cluster_silence)
        self.directory = Path(tempfile.mkdtemp(dir=site.directory, prefix=f"seed{seed}-"))
        self.functions = {it.name: site.plane.register(it.definition(self.directory)) for it in WORKLOADS}
        self.clients = Clients(site, {name: function.id for name, function in self.functions.items()})
        self.callers = Callers(self.clients, self.history)
        self.writers = Writers(site, self.history, self.directory)
        self._journals = JournalReader(self.directory)
        self._random = random.Random(seed)
        self._old_tracebacks = audit.tracebacks(site.directory)

    @contextmanager
    def under_load(self):
        """Deploy the test functions, and keep sending calls and management requests until the `with` block ends.

        An `AssertionError` in the block ends the block early, for example when the control plane does not recover from
        a fault. The error does not propagate. It is added to the run's history, the record that is checked afterwards.
        """
        for it in WORKLOADS:
            bounds = {"minInstances": it.instances, "maxInstances": it.instances, "maxRequestConcurrency": it.limit}
            ok(self.functions[it.name].try_deploy(**bounds))
        for function in self.functions.values():
            function.until_status("ACTIVE")
        done, writers = threading.Event(), self.writers
        watchers = [partial(writers.watch_frontend, frontend) for frontend in self.site.parts["invocation"]]
        loops = [self.callers.run, writers.churn_functions, writers.launch_tasks, writers.churn_keys, *watchers]
        running = [self.site.plane.threads.submit(loop, done) for loop in loops]
        try:
            self._settle([])
            yield
        except AssertionError as error:
            self.history.mishaps.append(str(error))
        finally:
            done.set()
            for loop in running:
                loop.result()

    def inject(self, step):
        """Inject the fault that `step` describes, wait for recovery, and add the fault to the record of the run.

        If one cluster then has more than half of a function's instances, this stops instances there until it no longer
        does. Each of those stops is recorded as one more fault.
        """
        self._inject(step, self._victims(step))
        # Rebalance the instances over the clusters, so that a later fault in either cluster affects some.
        while surplus := self._surplus_instances():
            self._inject(Step(Action.STOP, "instance", 0), surplus)

    def runs(self):
        """Return the calls that the deployed test functions have started so far, read from their own logs.

        The calls are also saved in `self.history`, which is checked after the fault-injection run.
        """
        self.history.runs = self._journals.runs()
        return self.history.runs

    def instances(self):
        return [it for it in audit.instances_in(self.directory, self.site.plane) if it.function in _WANTED]

    def audit(self, timeout=_RECOVERY_SECONDS):
        """Read the control plane's final state into the record of the run (the history), and return that record.

        The control plane first gets up to `timeout` seconds to finish recovering from the faults.
        """
        history, plane, frontends = self.history, self.site.plane, self.site.parts["invocation"]

        def is_in_order():
            history.headcounts, history.claimed = (
                audit.instance_counts(plane, self.directory),
                audit.claimed_slots(plane),
            )
            return not any(checker.no_orphans(history))

        self.writers.forget_refusals()
        with suppress(AssertionError):  # On a timeout, the checker reports what is still wrong.
            until_recovered(
                lambda: all([is_in_order(), *map(self.writers.try_revoked_keys, frontends)]), within=timeout
            )
        history.stored = audit.stored_values(plane, {write.subject for write in history.writes})
        polled = [(call, frontend) for call in history.calls if call.request_id for frontend in frontends]
        history.results = [self._fetch_result(call, frontend) for call, frontend in polled]
        self.runs()
        history.task_starts = audit.task_starts(self.directory)
        history.mishaps += audit.tracebacks(self.site.directory) - self._old_tracebacks
        return history

    def clear(self):
        """Delete every function and task, and wait until the clusters have no capacity allocated."""
        self.delete_workloads()
        until_recovered(lambda: not audit.claimed_slots(self.site.plane))

    def delete_workloads(self):
        plane = self.site.plane
        paths = [*map(audit.path_of, audit.functions(plane)), *(f"{TASKS}/{it['id']}" for it in audit.tasks(plane))]
        for path in paths:
            ok(plane.http.delete(path), 204)

    def _fetch_result(self, call, frontend):
        reply = self.clients.fetch_result(frontend, call.request_id)
        return FetchedResult(call.id, frontend.name, reply.status, reply.text)

    def _surplus_instances(self):
        """Return one instance of each function that has more than half of its instances on one cluster."""
        instances = self.instances()
        counts = Counter((it.function, it.cluster) for it in instances)
        crowded = [it for it in instances if counts[it.function, it.cluster] > _WANTED[it.function] / 2]
        return list({it.function: it for it in crowded}.values())

    def _victims(self, step):
        if step.action is Action.OUTAGE:
            return self.site.parts[step.role]
        if step.role == "instance":
            instances = sorted(self.instances(), key=lambda instance: instance.cluster)
            return [self._random.choice([it for it in instances if it.function == name]) for name in _WANTED]
        return [self._random.choice(self.site.parts[role]) for role in step.role.split("+")]

    def _inject(self, step, victims):
        names, observed = frozenset(victim.name for victim in victims), {}
        before = {(it.name, it.cluster) for it in self.instances()}
        losses = audit.cluster_losses(self.site.directory)
        if step.role == "nats":
            observed["clients"] = self.site.clients_of(victims)
        self._wait_for_burst()
        began = struck = healed = time.monotonic()
        try:
            with self._apply_fault(step.action, victims):
                struck = time.monotonic()
                observed |= self._act_during_fault(step, names)
                time.sleep(step.seconds)
            healed = time.monotonic()
            if step.role == "agent":
                observed |= self._observe_silence(step, *victims, began)
            self._settle(victims)
        except AssertionError as error:
            raise AssertionError(f"after {step}: {error}") from error
        finally:
            removed = frozenset(before - {(it.name, it.cluster) for it in self.instances()})
            observed["lost"] = frozenset(audit.cluster_losses(self.site.directory) - losses)
            times = began, struck, healed, time.monotonic()
            self.history.faults.append(Fault(step.action, step.role, names, *times, removed=removed, **observed))

    def _observe_silence(self, step, agent, began):
        """Measure for how long a fault kept an agent from reporting. Call this as soon as the fault has been undone.

        Return what was observed, as keyword arguments for the `Fault` record.
        """
        if step.action in (Action.PAUSE, Action.CUT, Action.LOSE):
            return {"silenced": agent.name, "silence": time.monotonic() - began}
        with cpu_quota(step.start_cpus, [agent.process]) if step.start_cpus else nullcontext():
            silence = agent.until_connected_to(self.site.parts["gateway"]) - agent.exited_at
            if step.start_cpus:
                agent.daemon.until_output_matches("has started")
        return {"silenced": agent.name, "silence": silence}

    def _wait_for_burst(self):
        """Wait until a new burst of calls has started, so that the next fault hits while calls are in progress."""
        known = len(self.runs())
        until_recovered(lambda: len(self.runs()) >= known + HTTP.instances, every=0.01)

    def _apply_fault(self, action, victims):
        """Return a context manager inside which the fault is in effect, and whose exit undoes it.

        A network cut begins only when the block is entered. Any other fault is applied before this method returns.
        """
        if action in (Action.CUT, Action.LOSE):
            return self.site.cutting(victims)
        undo = ExitStack()
        if action is Action.PAUSE:
            for process in (victim.process for victim in victims):
                process.suspend()
                undo.callback(process.resume)
        else:
            run_in_parallel(lambda victim: victim.stop() if action is Action.STOP else victim.kill(), victims)
            undo.callback(run_in_parallel, lambda victim: victim.start(), victims)
        return undo

    def _act_during_fault(self, step, victims):
        """Perform a test step's actions, such as restarting a process, while its injected fault is in effect.

        Return what was observed, as keyword arguments for the `Fault` record.
        """
        observed = {}
        if step.restarting:
            restarted = self._random.choice(self.site.parts[step.restarting])
            restarted.stop()
            restarted.start()
            if step.restarting == "agent":
                observed = self._observe_silence(step, restarted, None)
            restarted.until_listening()
        if step.action is Action.LOSE:
            until_recovered(lambda: sum(it.cluster not in victims for it in self.instances()) == _WANTED.total())
            until_recovered(lambda: len(self._listed()) == _WANTED.total())
            observed["replaced"] = time.monotonic()
        if step.action is Action.OUTAGE and step.role in _PATH_NEEDING_ROLE:
            path = _PATH_NEEDING_ROLE[step.role]
            observed["management"] = self.site.request("GET", path, headers=owner_headers("nobody")).status
        return observed

    def _settle(self, victims):
        """Wait until the system has recovered from a fault.

        Every process must be healthy, and the calls sent earlier must have ended. Every `invocation` replica must also
        have delivered a new call to every instance, and a new call of every kind must have succeeded.
        """
        healed, sent = time.monotonic(), len(self.history.sent)

        def is_every_path_used():
            instances = self.instances()
            names = {it.name for it in instances}
            paths = {(run.door, run.instance) for run in self.runs() if run.began > healed}
            used = all((frontend, name) in paths for frontend in self.history.doors for name in names)
            return used and Counter(it.function for it in instances) == _WANTED and names == self._listed()

        self.site.until_healthy(*victims)
        until_recovered(lambda: self.callers.have_ended(sent))
        until_recovered(is_every_path_used)
        until_recovered(
            lambda: {it.kind for it in self.history.calls if it.began > healed and not it.failed} == {*Kind}
        )

    def _listed(self):
        replies = [self.site.request("GET", function.path) for function in self.functions.values()]
        instances = [it for reply in replies if reply.status == 200 for it in reply.json["function"]["activeInstances"]]
        return {it["instanceId"] for it in instances if it["instanceStatus"] == "RUNNING"}
