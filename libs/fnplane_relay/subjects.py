"""Where the relay's messages go.

Every subject that a worker may use names its version and instance. So a bus login can confine a worker to its own
calls, and a dispatcher learns who is speaking from the subject, which the bus vouches for. A worker's address also
holds a boot id, and a dispatcher's name is one, so nothing meant for a process reaches its successor.
"""

from typing import NamedTuple
from uuid import uuid4

LOAD = "relay.v1.load"
LOAD_WANTED = "relay.v1.load-wanted"
_VERSION_PREFIX = 8


class Address(NamedTuple):
    version: str
    instance: str
    boot: str

    def __str__(self) -> str:
        return ".".join(self)

    @classmethod
    def ending(cls, subject: str) -> "Address":
        return cls(*subject.rsplit(".", 3)[1:])


EVERY_WORKER = Address("*", "*", "*")


def to_worker(worker: Address, dispatcher: str) -> str:
    return f"relay.v1.worker.{worker}.{dispatcher}"


def to_dispatcher(dispatcher: str, worker: Address) -> str:
    return f"relay.v1.dispatcher.{dispatcher}.{worker}"


def finished(worker: Address) -> str:
    """Where a worker announces results. It has a dispatcher's form, so that every worker's login allows it."""
    return to_dispatcher("results", worker)


def announcement(worker: Address) -> str:
    return f"relay.v1.status.{worker}"


def held(worker: Address) -> str:
    """Where a worker says how many bindings and unpolled calls it has. No dispatcher has them, yet they are load."""
    return f"relay.v1.held.{worker}"


def position(call: str) -> str:
    return f"relay.v1.position.{call}"


def rate_counter(dispatcher: str) -> str:
    return f"relay.v1.rates.{dispatcher}"


def roll_call(version: str, dispatcher: str) -> str:
    return f"relay.v1.roll-call.{version}.{dispatcher}"


def new_binding_id(version: str) -> str:
    """A UUID that begins as its version's does, so that the id alone gives a subject that its worker may hear."""
    return version[:_VERSION_PREFIX] + str(uuid4())[_VERSION_PREFIX:]


def binding(id: str, dispatcher: str) -> str:
    return f"relay.v1.binding.{id[:_VERSION_PREFIX]}.{id}.{dispatcher}"


def bounce(dispatcher: str, call: str) -> str:
    """Where the bus says that nobody got a call. No worker can publish here."""
    return f"relay.v1.bounce.{dispatcher}.{call}"


def worker_grant(version: str, instance: str) -> tuple[list[str], list[str]]:
    """All that the worker of one instance may publish to, and all that it may subscribe to."""
    worker = Address(version, instance, "*")
    return [to_dispatcher("*", worker), announcement(worker), held(worker)], [
        to_worker(worker, "*"),
        roll_call(version, "*"),
        f"relay.v1.binding.{version[:_VERSION_PREFIX]}.*.*",
    ]


def last_part(subject: str) -> str:
    return subject.rpartition(".")[2]
