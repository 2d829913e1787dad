"""The steady management writes: functions, tasks and keys come and go, and revoked keys are tried at every door."""

import itertools
import time
from uuid import uuid4

from fnplane_core.identity.keys import FUNCTIONS_SERVICE
from tests.drill.callers import definition
from tests.drill.history import Verdict, Write
from tests.drill.requests import ask
from tests.e2e.plane import CPU, bearer, in_days, policy
from tests.e2e.tasks import ON_CPU, TASKS

_PACE_SECONDS = 1
_NO_FUNCTION = str(uuid4())


def owner_of(key):
    return {"Key-Issuer-Id": FUNCTIONS_SERVICE, "Key-Owner-Id": key}


class Writers:
    """After a write that fails, its subject is left as it is, for the audit to find."""

    def __init__(self, site, history, directory):
        self._site = site
        self._history = history
        self._directory = directory
        self._revoked = {}
        self._refused = set()

    def churn_functions(self, done):
        """Each is registered with a secret, deployed, tagged, and then either undeployed or deleted."""
        for number in itertools.count():
            if done.is_set():
                return
            name = f"function-{self._directory.name}-{number}"
            body = definition(name, self._directory) | {"secrets": [{"name": "A", "value": name}]}
            if reply := self._write(name, "idle", "POST", "/v2/nvcf/functions", body):
                ids = "functions/{id}/versions/{versionId}".format(**reply.json["function"])
                path, deployment = f"/v2/nvcf/{ids}", f"/v2/nvcf/deployments/{ids}"
                for step in (
                    ("deployed", "POST", deployment, {"deploymentSpecifications": [CPU]}),
                    ("deployed tagged", "PUT", path, {"tags": ["tagged"]}),
                    ("idle tagged", "DELETE", deployment) if number % 2 else (None, "DELETE", path),
                ):
                    if done.wait(_PACE_SECONDS) or not self._write(name, *step):
                        break
            done.wait(_PACE_SECONDS)

    def launch_tasks(self, done):
        """Each notes that it has started, and ends."""
        for number in itertools.count():
            name = f"task-{self._directory.name}-{number}"
            body = {"name": name, "gpuSpecification": ON_CPU, "containerImage": f"process://{self._directory}"}
            self._write(name, "made", "POST", TASKS, body | {"containerArgs": f"sh -c 'echo {name} >> tasks'"})
            if done.wait(8 * _PACE_SECONDS):
                return

    def churn_keys(self, done):
        """Each is used at every door, which then remembers it. Three in four are revoked, a turn later."""
        previous = None
        for number in itertools.count():
            name = f"key-{self._directory.name}-{number}"
            body = {"description": name, "expires_at": in_days(1), "authorizations": policy("invoke_function")}
            if reply := self._write(name, "made", "POST", "/v1/keys", body, owner_of(name)):
                for door in self._site.parts["invocation"]:
                    self._accepts(door, reply.json["value"])
                if previous and number % 4:
                    self.revoke(*previous)
                previous = name, reply.json
            if done.wait(2 * _PACE_SECONDS):
                return

    def revoke(self, name, key):
        if self._write(name, None, "DELETE", f"/v1/keys/{key['id']}", None, owner_of(name)):
            self._revoked[name] = key["value"]

    def watch_door(self, door, done):
        while not done.wait(0.1):
            self.try_revoked_keys(door)

    def try_revoked_keys(self, door):
        """Those that the door has yet to refuse. True if there are none left."""
        for name, value in list(self._revoked.items()):
            asked = time.monotonic()
            if (name, door) not in self._refused and (accepted := self._accepts(door, value)) is not None:
                self._history.verdicts.append(Verdict(name, door.name, asked, accepted))
                self._refused |= set() if accepted else {(name, door)}
        return all((name, door) in self._refused for name in list(self._revoked))

    def forget_refusals(self):
        self._refused.clear()

    def _accepts(self, door, key):
        """None if it cannot say. The function does not exist, which only a caller with a good key gets to hear."""
        reply = ask([door], "POST", "/", bearer(key) | {"function-id": _NO_FUNCTION}, patience=2)
        return {404: True, 403: False}.get(reply.status)

    def _write(self, subject, value, method, path, body=None, headers=None):
        """The reply, if it acknowledges the write."""
        reply = self._site.ask(method, path, body, headers)
        write = Write(subject, value, reply.began, reply.ended, reply.status, reply.text * (reply.status // 100 != 2))
        self._history.writes.append(write)
        return reply if write.acknowledged else None
