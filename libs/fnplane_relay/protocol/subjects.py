"""The bus subjects that the relay uses.

Every subject that a worker may use names its version and instance. Bus credentials can therefore restrict a worker to
its own calls, and a dispatcher can trust the subject to identify the sender. A worker's address includes a random boot
id, and a dispatcher's name is such an id, so a restarted process never receives messages meant for its predecessor.
"""

from typing import NamedTuple
from uuid import uuid4

LOAD = "relay.v1.load"
LOAD_REQUEST = "relay.v1.load-wanted"
_VERSION_PREFIX_LENGTH = 8


class WorkerAddress(NamedTuple):
    """Identifies one worker process by its function version id, its instance id and its boot id."""

    version: str
    instance: str
    boot: str

    def __str__(self) -> str:
        return ".".join(self)

    @classmethod
    def from_subject(cls, subject: str) -> "WorkerAddress":
        """Parse the worker address from the last three tokens of a subject."""
        return cls(*subject.rsplit(".", 3)[1:])


ANY_WORKER = WorkerAddress("*", "*", "*")


def to_worker(worker: WorkerAddress, dispatcher: str) -> str:
    return f"relay.v1.worker.{worker}.{dispatcher}"


def to_dispatcher(dispatcher: str, worker: WorkerAddress) -> str:
    return f"relay.v1.dispatcher.{dispatcher}.{worker}"


def result_ready(worker: WorkerAddress) -> str:
    """Return the subject on which a worker announces results.

    It has the form of a dispatcher's subject, so that every worker's credentials already allow it.
    """
    return to_dispatcher("results", worker)


def announcement(worker: WorkerAddress) -> str:
    """Return the subject on which a worker broadcasts its status to all dispatchers."""
    return f"relay.v1.status.{worker}"


def held(worker: WorkerAddress) -> str:
    """Return the subject on which a worker reports how many sticky sessions and pollable calls it holds.

    These count as load, but no dispatcher tracks them.
    """
    return f"relay.v1.held.{worker}"


def position(call_id: str) -> str:
    """Return the subject on which replicas are asked for a call's position in their queues."""
    return f"relay.v1.position.{call_id}"


def rate_counter(dispatcher: str) -> str:
    """Return the subject on which a replica is asked to charge calls to the rate limit counters that it owns."""
    return f"relay.v1.rates.{dispatcher}"


def probe(version: str, dispatcher: str) -> str:
    """Return the subject on which a dispatcher asks all the workers of a version for their status."""
    return f"relay.v1.roll-call.{version}.{dispatcher}"


def new_session_id(version: str) -> str:
    """Return a new sticky session id: a UUID that starts with the same characters as the version's id.

    The session id alone is then enough to build a subject that the version's workers may subscribe to.
    """
    return version[:_VERSION_PREFIX_LENGTH] + str(uuid4())[_VERSION_PREFIX_LENGTH:]


def session(session_id: str, dispatcher: str) -> str:
    """Return the subject on which a replica asks to join a sticky session."""
    return f"relay.v1.binding.{session_id[:_VERSION_PREFIX_LENGTH]}.{session_id}.{dispatcher}"


def bounce(dispatcher: str, call_id: str) -> str:
    """Return the reply subject on which the bus reports an undeliverable call. No worker can publish to it."""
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
