"""Load balancing for LLM requests. This module does no I/O, so that a simulation can also run it."""

import hashlib
import math
import random
import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import Protocol, TypeVar

from fnplane_core.llm import RoutingMethod
from fnplane_invocation.llm.pace import Pace, Paces
from fnplane_invocation.llm.prefixes import Prefixes, prefixes_of
from fnplane_invocation.llm.prompts import Prompt
from fnplane_relay.subjects import Address

_BAND_SECONDS = 0.02
_SHARE_OF_GAP_TO_WAIT = 0.25
_HOME_QUEUE_SECONDS = 2.0
_MOST_OVER_MEAN_LOAD = 1.1


class Instance(Protocol):
    """The view of a worker that LLM load balancing needs."""

    address: Address

    @property
    def free(self) -> int: ...

    @property
    def load(self) -> int:
        """The number of calls that the worker is running, across all replicas."""


T = TypeVar("T", bound=Instance)


class Router:
    """What one replica has observed about instances: cached prefixes, prefill rates and round-robin positions."""

    def __init__(
        self,
        prefixes: Prefixes,
        tell_others: Callable[[list[int], str], None],
        *,
        home_size: int = 0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.prefixes = prefixes
        self.tell_others = tell_others
        """Tells the other replicas about prefixes that an instance has received for the first time."""
        self.home_size = home_size
        """The number of instances that `wait-and-widen` prefers for a session."""
        self.clock = clock
        self.paces = Paces(clock)
        self.turns: dict[str, Address] = {}

    def forget_unused(self) -> None:
        self.paces.forget_unused()
        self.turns = {pool: address for pool, address in self.turns.items() if address in self.paces}


class Choice:
    """Chooses the instance for one prompt, using the model's routing method.

    `choose` leaves the shared state unchanged, because it is called repeatedly while the call is queued.
    """

    def __init__(self, router: Router, method: RoutingMethod, pool: str, prompt: Prompt) -> None:
        self._router = router
        self._method = method
        self._pool = pool
        self._tokens = prompt.input_tokens
        self._key = prompt.affinity_key
        self._prefixes = prefixes_of(pool, prompt.opening) if method is RoutingMethod.PREFIX_AWARE else []
        self._draws: dict[str, float] = {}
        self._last: Address | None = None
        self._tried: list[Address | None] = []
        self._queued: tuple[Pace, int, float] | None = None
        """While the prompt awaits its first token: its instance's stats, the backlog including it, and the start time.
        """

    def choose(self, peers: Sequence[T], waited: float) -> T | None:
        """Choose a worker. Returning None, or a worker with no free slot, keeps the call queued."""
        if self._tried:
            peers = self.untried(peers) or peers
        if len(peers) == 1:
            return peers[0]
        free = [peer for peer in peers if peer.free > 0]
        match self._method:
            case RoutingMethod.POWER_OF_TWO:
                pass
            case RoutingMethod.PULSAR if self._key:
                return self._ranked(peers)[0]
            case RoutingMethod.PULSAR_WAIT_AND_WIDEN if self._key:
                return self._home_or_wider(self._ranked(peers), waited)
            case RoutingMethod.WAIT_AND_WIDEN | RoutingMethod.PULSAR_WAIT_AND_WIDEN:
                home = self._ranked(peers)[: self._router.home_size] if self._key and self._router.home_size else []
                return self._widening(home, waited) or self._widening(peers, waited)
            case RoutingMethod.PREFIX_AWARE if self._prefixes and free:
                return self._longest_prefix(free, sum(peer.load for peer in peers) + 1, len(peers))
            case RoutingMethod.ROUND_ROBIN if free:
                last = self._router.turns.get(self._pool, ())
                return min(free, key=lambda peer: (peer.address <= last, peer.address))
            case RoutingMethod.RANDOM if free:
                return random.choice(free)
        return self._best_of_two(free)

    def offered(self, peer: Instance) -> None:
        self.leave()
        router, pace = self._router, self._router.paces.of(peer.address)
        pace.queued_tokens += self._tokens
        self._queued = (pace, pace.queued_tokens, router.clock())
        self._last = router.turns[self._pool] = peer.address
        if self._prefixes and (news := router.prefixes.remember(self._prefixes, peer.address.instance)):
            router.tell_others(news, peer.address.instance)

    def first_token(self) -> None:
        """Update the instance's prefill rate from this prompt's time to first token."""
        if self._queued:
            pace, tokens, since = self._queued
            now = self._router.clock()
            pace.measure(tokens, now - since, now)
            self.leave()

    def leave(self) -> None:
        """Remove this prompt's tokens from its instance's backlog."""
        if self._queued:
            self._queued[0].queued_tokens -= self._tokens
            self._queued = None

    def avoid(self) -> None:
        """Avoid the worker that was last chosen, because its model server asked for a retry elsewhere."""
        self._tried.append(self._last)
        self.leave()

    def untried(self, peers: Sequence[T]) -> list[T]:
        return [peer for peer in peers if peer.address not in self._tried]

    def _best_of_two(self, peers: Sequence[T]) -> T | None:
        """Pick two workers at random, and return the one with the lower estimated time to first token."""
        if len(peers) < 2:
            return peers[0] if peers else None
        drawn = int(random.random() * len(peers))
        one, other = peers[drawn], peers[drawn - 1 - int(random.random() * (len(peers) - 1))]
        first, second = self._router.paces.times_to_first_token((one.address, other.address), self._tokens)
        # The estimate ignores calls that are already generating, so break near ties by the number of calls.
        if abs(first - second) < _BAND_SECONDS:
            first, second = one.load, other.load
        return one if first <= second else other

    def _widening(self, peers: Sequence[T], waited: float) -> T | None:
        """Choose among the free workers with the lowest estimated time to first token, widening as the call waits.

        A slower worker becomes eligible once the call has waited a fraction of the extra time that it would take there.
        """
        times = self._router.paces.times_to_first_token([peer.address for peer in peers], self._tokens)
        opened_bands = waited / _SHARE_OF_GAP_TO_WAIT // _BAND_SECONDS + 1
        slowest = min(times, default=0) + opened_bands * _BAND_SECONDS
        return self._best_of_two([it for it, then in zip(peers, times, strict=True) if it.free > 0 and then < slowest])

    def _home_or_wider(self, ranked: list[T], waited: float) -> T | None:
        """Return the top-ranked worker if it is free and its backlog is short, or else try ever more of the ranking."""
        if (
            ranked[0].free > 0
            and self._router.paces.times_to_first_token([ranked[0].address], 0)[0] <= _HOME_QUEUE_SECONDS
        ):
            return ranked[0]
        bands = (ranked[: 2 << doublings] for doublings in range(len(ranked).bit_length()))
        return next((peer for band in bands if (peer := self._widening(band, waited))), None)

    def _ranked(self, peers: Sequence[T]) -> list[T]:
        """Rank the workers for the prompt's affinity key by rendezvous hashing, weighted by prefill rate.

        Weights are rounded to powers of two, because otherwise every measurement would move some sessions.
        """
        rates = [self._router.paces.proven_rate(peer.address) for peer in peers]
        usual = median([rate for rate in rates if rate] or [1.0])
        scores = {
            peer.address: self._draw(self._key, peer) / (2 ** math.trunc(math.log2(rate / usual)) if rate else 1)
            for peer, rate in zip(peers, rates, strict=True)
        }
        return sorted(peers, key=lambda peer: scores[peer.address])

    def _longest_prefix(self, free: list[T], calls: int, instances: int) -> T:
        """Choose the free worker with the longest cached prefix, among those whose load is near or below the mean.

        An unseen prefix is placed by its hash, so that replicas agree even before they exchange updates.
        """
        bound = math.ceil(_MOST_OVER_MEAN_LOAD * calls / instances)
        within = {peer.address.instance: peer for peer in free if peer.load < bound}
        if not within:
            return min(free, key=lambda peer: peer.load)
        if holders := self._router.prefixes.longest_among(self._prefixes, within):
            return min((within[instance] for instance in holders), key=lambda peer: peer.load)
        return min(within.values(), key=lambda peer: self._draw(b"%d" % self._prefixes[0], peer))

    def _draw(self, key: bytes, peer: Instance) -> float:
        """Return an exponentially distributed hash of the key and the worker, which is the same on every replica."""
        instance = peer.address.instance
        if instance not in self._draws:
            digest = hashlib.blake2b(f"{self._pool}\0{instance}\0".encode() + key, digest_size=6).digest()
            self._draws[instance] = -math.log((int.from_bytes(digest) + 0.5) / 2**48)
        return self._draws[instance]
