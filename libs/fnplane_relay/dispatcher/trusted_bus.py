"""A wrapper around the bus that drops messages to and from workers that are no longer trusted.

The bus authenticates a worker when it connects, and from then on lets it use only the subjects of its own instance. But
the worker can stay connected after its instance has been terminated, or after its cluster's credentials have been
revoked. This wrapper cuts such a worker off. All code that talks to workers uses the wrapper, so to that code the
worker appears to be gone.
"""

from collections.abc import Callable, Container
from functools import lru_cache, partial

from fnplane_core.bus import Bus, Message, Subscription
from fnplane_core.bus.interface import Handler
from fnplane_relay.protocol import subjects
from fnplane_relay.protocol.subjects import ANY_WORKER, WorkerAddress

_TO_WORKER = subjects.to_worker(ANY_WORKER, "*").partition("*")[0]
_FROM_WORKER = f".{ANY_WORKER}"


@lru_cache(16384)
def _recipient(subject: str) -> str | None:
    """Return the instance whose worker a subject addresses, if it addresses one."""
    return subject.rsplit(".", 3)[1] if subject.startswith(_TO_WORKER) else None


class TrustedWorkerBus:
    """A bus that drops messages to and from instances whose ids are not in `trusted`.

    `on_untrusted` is called for each message that is received from such an instance.
    """

    def __init__(self, bus: Bus, trusted: Container[str], on_untrusted: Callable[[], None]) -> None:
        self._bus = bus
        self._trusted = trusted
        self._on_untrusted = on_untrusted

    def publish(self, subject: str, data: bytes, reply: str = "") -> bool:
        if (instance := _recipient(subject)) and instance not in self._trusted:
            # Report the message as undeliverable, which tells a dispatcher that the call is safe to send elsewhere.
            return self._bus.publish(reply, b"") if reply else True
        return self._bus.publish(subject, data, reply)

    def subscribe(self, subject: str, handler: Handler, *, group: str = "") -> Subscription:
        filtered = partial(self._deliver_if_trusted, handler) if subject.endswith(_FROM_WORKER) else handler
        return self._bus.subscribe(subject, filtered, group=group)

    def check(self) -> None:
        self._bus.check()

    async def close(self) -> None:
        await self._bus.close()

    def _deliver_if_trusted(self, handler: Handler, message: Message) -> None:
        if WorkerAddress.from_subject(message.subject).instance in self._trusted:
            handler(message)
        else:
            self._on_untrusted()
