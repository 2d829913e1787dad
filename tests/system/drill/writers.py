"""Sends management requests while faults are injected, and tries revoked API keys at every `invocation` replica."""

import itertools
import time
from uuid import uuid4

from tests.support.credentials import owner_headers
from tests.support.plane import CPU, bearer, in_days, policy
from tests.support.tasks import ON_CPU, TASKS
from tests.system.drill.history import KeyCheck, Write
from tests.system.drill.requests import send_request
from tests.system.drill.workloads import HTTP

_PACE_SECONDS = 1
_NO_FUNCTION = str(uuid4())


class Writers:
    """Keeps sending management requests for functions, tasks and API keys, and records each one's outcome.

    The constructor sends nothing. `churn_functions`, `launch_tasks`, `churn_keys` and `watch_frontend` each loop until
    the event `done` is set, and `Drill.under_load` runs each in its own thread.

    After a request fails, its resource is not changed again. The final check can then see what state the failure left.
    """

    def __init__(self, site, history, directory):
        self._site = site
        self._history = history
        self._directory = directory
        self._revoked = {}
        self._refused = set()

    def churn_functions(self, done):
        """Keep creating and changing functions until the event `done` is set.

        Each function is registered with a secret, deployed, tagged, and then either undeployed or deleted.
        """
        for number in itertools.count():
            if done.is_set():
                return
            name = f"function-{self._directory.name}-{number}"
            body = HTTP.definition(self._directory, name) | {"secrets": [{"name": "A", "value": name}]}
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
        """Until `done` is set, launch tasks that append their name to a file and exit."""
        for number in itertools.count():
            name = f"task-{self._directory.name}-{number}"
            body = {"name": name, "gpuSpecification": ON_CPU, "containerImage": f"process://{self._directory}"}
            self._write(name, "made", "POST", TASKS, body | {"containerArgs": f"sh -c 'echo {name} >> tasks'"})
            if done.wait(8 * _PACE_SECONDS):
                return

    def churn_keys(self, done):
        """Keep creating and revoking API keys until the event `done` is set.

        Each new key is used once at every `invocation` replica, so that all replicas cache it. Three out of four keys
        are then revoked, each right after the next key has been created.
        """
        previous = None
        for number in itertools.count():
            name = f"key-{self._directory.name}-{number}"
            body = {"description": name, "expires_at": in_days(1), "authorizations": policy("invoke_function")}
            if reply := self._write(name, "made", "POST", "/v1/keys", body, owner_headers(name)):
                for frontend in self._site.parts["invocation"]:
                    self._accepts(frontend, reply.json["value"])
                if previous and number % 4:
                    self.revoke(*previous)
                previous = name, reply.json
            if done.wait(2 * _PACE_SECONDS):
                return

    def revoke(self, name, key):
        if self._write(name, None, "DELETE", f"/v1/keys/{key['id']}", None, owner_headers(name)):
            self._revoked[name] = key["value"]

    def watch_frontend(self, frontend, done):
        while not done.wait(0.1):
            self.try_revoked_keys(frontend)

    def try_revoked_keys(self, frontend):
        """Try each revoked API key at the `invocation` replica `frontend`, and return whether it has refused them all.

        A key that this replica has already refused is not tried again.
        """
        for name, value in list(self._revoked.items()):
            sent_at = time.monotonic()
            if (name, frontend) not in self._refused and (accepted := self._accepts(frontend, value)) is not None:
                self._history.verdicts.append(KeyCheck(name, frontend.name, sent_at, accepted))
                self._refused |= set() if accepted else {(name, frontend)}
        return all((name, frontend) in self._refused for name in list(self._revoked))

    def forget_refusals(self):
        self._refused.clear()

    def _accepts(self, frontend, key):
        """Return whether an `invocation` replica accepts the API key, or None if its response is inconclusive.

        The request names a function that does not exist, so a valid key gets 404 and a revoked one gets 403.
        """
        reply = send_request([frontend], "POST", "/", bearer(key) | {"function-id": _NO_FUNCTION}, timeout=2)
        return {404: True, 403: False}.get(reply.status)

    def _write(self, subject, value, method, path, body=None, headers=None):
        """Send an API request that changes something, and record its outcome for the checks after the run.

        Return the reply if the request succeeded, and otherwise None.
        """
        reply = self._site.request(method, path, body, headers)
        write = Write(subject, value, reply.began, reply.ended, reply.status, reply.text * (reply.status // 100 != 2))
        self._history.writes.append(write)
        return reply if write.acknowledged else None
