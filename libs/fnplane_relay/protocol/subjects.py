"""The bus subjects on which dispatchers and workers exchange function calls.

Every subject that a worker may publish to contains its function version and its instance. Bus credentials can therefore
restrict a worker to its own calls, and a dispatcher can trust the subject to identify the sender.

Each worker and each dispatcher also picks a random id when it starts, which appears in its subjects. So a restarted
process never receives messages that were meant for its predecessor.
"""

from functools import lru_cache
from typing import NamedTuple
from uuid import uuid4

LOAD = "relay.v1.load"
LOAD_UPDATE = "relay.v1.load-update"
LOAD_REQUEST = "relay.v1.load-wanted"
_VERSION_PREFIX_LENGTH = 8


class WorkerAddress(NamedTuple):
    """Identifies one worker process in bus subjects.

    It consists of the function version's id, the instance's id, and a boot id that the worker picks at random when it
    starts.
    """

    version: str
    instance: str
    boot: str

    def __str__(self) -> str:
        return ".".join(self)

    @staticmethod
    @lru_cache(16384)
    def from_subject(subject: str) -> "WorkerAddress":
        """Parse a worker's address from the last three dot-separated parts of a bus subject.

        They are its version id, its instance id, and a random id that it picked when it started.
        """
        return WorkerAddress(*subject.rsplit(".", 3)[1:])


ANY_WORKER = WorkerAddress("*", "*", "*")


def to_worker(worker: WorkerAddress, dispatcher: str) -> str:
    return f"relay.v1.worker.{worker}.{dispatcher}"


def to_dispatcher(dispatcher: str, worker: WorkerAddress) -> str:
    return f"relay.v1.dispatcher.{dispatcher}.{worker}"


def result_ready(worker: WorkerAddress) -> str:
    """Return the bus subject on which a worker announces that a slow call's result is ready to be stored.

    It is the subject of an imaginary dispatcher named `results`. Workers are allowed to publish to every dispatcher's
    subject, so they need no extra permission for this one.
    """
    return to_dispatcher("results", worker)


def announcement(worker: WorkerAddress) -> str:
    """Return the subject on which a worker broadcasts its status to all dispatchers."""
    return f"relay.v1.status.{worker}"


def held(worker: WorkerAddress) -> str:
    """Return the subject on which a worker reports the load that no dispatcher tracks.

    That load is the worker's number of sticky sessions, plus its running calls that have returned 202.
    """
    return f"relay.v1.held.{worker}"


def position(call_id: str) -> str:
    """Return the bus subject for asking the `invocation` service's replicas where a call is in their queues."""
    return f"relay.v1.position.{call_id}"


def rate_counter(dispatcher: str) -> str:
    """Return the subject on which one `invocation` replica receives requests to count calls for a rate limit.

    Each rate limit's counter is kept by just one replica, and the other replicas ask that one to count their calls.
    `dispatcher` is the name of the replica that keeps the counter.
    """
    return f"relay.v1.rates.{dispatcher}"


def usage_flush(dispatcher: str) -> str:
    """Return the subject on which one `invocation` replica is asked to save the usage that it has counted."""
    return f"relay.v1.usage.{dispatcher}"


def probe(version: str, dispatcher: str) -> str:
    """Return the subject on which a dispatcher asks all the workers of a version for their status."""
    return f"relay.v1.roll-call.{version}.{dispatcher}"


def new_session_id(version: str) -> str:
    """Return a new sticky session id: a UUID that starts with the same eight characters as the version's id.

    A session's bus subject must contain those characters, because a worker may subscribe only to the session subjects
    of its own function version. Putting them in the session id lets a dispatcher build the subject from that id alone,
    without knowing the version.
    """
    return version[:_VERSION_PREFIX_LENGTH] + str(uuid4())[_VERSION_PREFIX_LENGTH:]


def session(session_id: str, dispatcher: str) -> str:
    """Return the subject on which a dispatcher asks to join a client connection to an existing sticky session.

    The worker that holds the session subscribes to this subject.
    """
    return f"relay.v1.binding.{session_id[:_VERSION_PREFIX_LENGTH]}.{session_id}.{dispatcher}"


def bounce(dispatcher: str, call_id: str) -> str:
    """Return the reply subject on which the bus reports that it could not deliver a call to a worker.

    Workers may not publish to this subject, so they cannot forge such a report.
    """
    return f"relay.v1.bounce.{dispatcher}.{call_id}"


def worker_permissions(version: str, instance: str) -> tuple[list[str], list[str]]:
    """Return the subjects that one instance's worker may publish to, and those that it may subscribe to."""
    worker = WorkerAddress(version, instance, "*")
    return [to_dispatcher("*", worker), announcement(worker), held(worker)], [
        to_worker(worker, "*"),
        probe(version, "*"),
        f"relay.v1.binding.{version[:_VERSION_PREFIX_LENGTH]}.*.*",
    ]


def last_token(subject: str) -> str:
    return subject.rpartition(".")[2]
