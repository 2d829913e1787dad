"""Load balancing for LLM requests. This module does no I/O, so that a simulation can also run it."""

import hashlib
import math
import random
import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import Protocol, TypeVar

from fnplane_contracts.llm import RoutingMethod
from fnplane_invocation.frontends.llm.prefill_stats import PrefillStats, PrefillTracker
from fnplane_invocation.frontends.llm.prefixes import PrefixIndex, prefix_checksums
from fnplane_invocation.frontends.llm.prompts import Prompt
from fnplane_relay.protocol.subjects import WorkerAddress

_BAND_SECONDS = 0.02
_WAIT_FRACTION = 0.25
_MAX_PREFERRED_BACKLOG_SECONDS = 2.0
_MAX_LOAD_OVER_MEAN = 1.1


class RoutableWorker(Protocol):
    """What LLM load balancing needs to know about a worker, which relays calls to one function instance."""

    address: WorkerAddress

    @property
    def free(self) -> int: ...

    @property
    def load(self) -> int:
        """The number of calls that the instance is running, whichever replicas of this service sent them."""


T = TypeVar("T", bound=RoutableWorker)


class RoutingState:
    """What one replica of this service remembers about instances, in order to balance LLM calls.

    It knows which prompt prefixes each instance has received, how fast each processes prompts, and which was chosen
    last for round robin.
    """

    def __init__(
        self,
        prefixes: PrefixIndex,
        publish_prefixes: Callable[[list[int], str], None],
        *,
        preferred_count: int = 0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.prefixes = prefixes
        self.publish_prefixes = publish_prefixes
        """A callback that tells the other replicas which prompt prefixes an instance has received for the first time.
        """
        self.preferred_count = preferred_count
        """How many instances the `wait-and-widen` routing method prefers for the prompts of one conversation.

        The preferred instances are chosen by hashing the conversation's session id. They are tried before any others,
        so that the conversation tends to stay on them. 0 means that no instance is preferred.
        """
        self.clock = clock
        self.prefill = PrefillTracker(clock)
        self.last_chosen: dict[str, WorkerAddress] = {}

    def remove_unused(self) -> None:
        self.prefill.remove_unused()
        self.last_chosen = {pool: address for pool, address in self.last_chosen.items() if address in self.prefill}


class LlmBalancingPolicy:
    """Chooses the instance for one prompt, by the load balancing method that is configured for the model.

    The dispatcher may call `choose` many times while the prompt is queued, so `choose` does not change the routing
    statistics that all calls share. Those are updated once, by `on_offered`, when the prompt has been sent to an
    instance.
    """

    def __init__(self, state: RoutingState, method: RoutingMethod, pool: str, prompt: Prompt) -> None:
        self._state = state
        self._method = method
        self._pool = pool
        self._tokens = prompt.input_tokens
        self._key = prompt.affinity_key
        self._prefixes = prefix_checksums(pool, prompt.prefix) if method is RoutingMethod.PREFIX_AWARE else []
        self._scores: dict[str, float] = {}
        self._last: WorkerAddress | None = None
        self._tried: list[WorkerAddress | None] = []
        self._queued: tuple[PrefillStats, int, float] | None = None
        """The data for measuring how fast an instance processes the prompt of the call that is being routed.

        The tuple holds the chosen instance's statistics, the number of prompt tokens waiting there (including this
        call's), and the time at which the call was sent. It is None before the call is sent, and after its first output
        token arrives.
        """

    def choose(self, workers: Sequence[T], waited: float) -> T | None:
        """Choose the worker, and so the instance, to which the prompt should be sent.

        Return None to keep the prompt queued. The chosen worker may already be at its concurrency limit, and the prompt
        then stays queued as well.
        """
        if self._tried:
            workers = self.untried(workers) or workers
        if len(workers) == 1:
            return workers[0]
        free = [worker for worker in workers if worker.free > 0]
        match self._method:
            case RoutingMethod.POWER_OF_TWO:
                pass
            case RoutingMethod.PULSAR if self._key:
                return self._ranked(workers)[0]
            case RoutingMethod.PULSAR_WAIT_AND_WIDEN if self._key:
                return self._preferred_or_widen(self._ranked(workers), waited)
            case RoutingMethod.WAIT_AND_WIDEN | RoutingMethod.PULSAR_WAIT_AND_WIDEN:
                preferred = (
                    self._ranked(workers)[: self._state.preferred_count]
                    if self._key and self._state.preferred_count
                    else []
                )
                return self._wait_and_widen(preferred, waited) or self._wait_and_widen(workers, waited)
            case RoutingMethod.PREFIX_AWARE if self._prefixes and free:
                return self._longest_prefix(free, sum(worker.load for worker in workers) + 1, len(workers))
            case RoutingMethod.ROUND_ROBIN if free:
                last = self._state.last_chosen.get(self._pool, ())
                return min(free, key=lambda worker: (worker.address <= last, worker.address))
            case RoutingMethod.RANDOM if free:
                return random.choice(free)
        return self._best_of_two(free)

    def on_offered(self, worker: RoutableWorker) -> None:
        """Record that the prompt was sent to an instance, so that the routing of later prompts takes it into account.

        The prompt's tokens are added to the count of tokens that the instance has yet to process. The prompt's prefixes
        are recorded as being in that instance's KV cache.
        """
        self.release()
        state, stats = self._state, self._state.prefill.for_worker(worker.address)
        stats.queued_tokens += self._tokens
        self._queued = (stats, stats.queued_tokens, state.clock())
        self._last = state.last_chosen[self._pool] = worker.address
        if self._prefixes and (added := state.prefixes.record(self._prefixes, worker.address.instance)):
            state.publish_prefixes(added, worker.address.instance)

    def on_first_token(self) -> None:
        """Record that the model has produced its first token for this request.

        The time that this took updates the estimate of how many prompt tokens the instance processes per second.
        """
        if self._queued:
            stats, tokens, since = self._queued
            now = self._state.clock()
            stats.measure(tokens, now - since, now)
            self.release()

    def release(self) -> None:
        """Stop counting this request's prompt tokens as work that its chosen instance has yet to process."""
        if self._queued:
            self._queued[0].queued_tokens -= self._tokens
            self._queued = None

    def exclude_last_worker(self) -> None:
        """Keep this request's retries away from the instance that was last chosen for it.

        This is called when that instance's model server asks for the request to be retried elsewhere. The instance can
        still be chosen again if no untried instance is left.
        """
        self._tried.append(self._last)
        self.release()

    def untried(self, workers: Sequence[T]) -> list[T]:
        return [worker for worker in workers if worker.address not in self._tried]

    def _best_of_two(self, workers: Sequence[T]) -> T | None:
        """Pick two workers at random, and return the one with the lower estimated time to first token.

        If the estimates are nearly equal, return the one that is running fewer calls. Return None if `workers` is
        empty.
        """
        if len(workers) < 2:
            return workers[0] if workers else None
        index = int(random.random() * len(workers))
        one, other = workers[index], workers[index - 1 - int(random.random() * (len(workers) - 1))]
        first, second = self._state.prefill.times_to_first_token((one.address, other.address), self._tokens)
        # The estimate ignores calls that are already generating, so break near ties by the number of calls.
        if abs(first - second) < _BAND_SECONDS:
            first, second = one.load, other.load
        return one if first <= second else other

    def _wait_and_widen(self, workers: Sequence[T], waited: float) -> T | None:
        """Choose a free worker with a low estimated time to first token, or return None to keep the call waiting.

        At first, a worker qualifies only if its estimate is close to the lowest estimate of all workers, including busy
        ones. If every such worker is busy, the call waits. Slower workers qualify as time passes: a worker whose
        estimate is N seconds above the lowest qualifies once the call has waited about `_WAIT_FRACTION` times N
        seconds.
        """
        times = self._state.prefill.times_to_first_token([worker.address for worker in workers], self._tokens)
        opened_bands = waited / _WAIT_FRACTION // _BAND_SECONDS + 1
        slowest = min(times, default=0) + opened_bands * _BAND_SECONDS
        return self._best_of_two(
            [worker for worker, estimate in zip(workers, times, strict=True) if worker.free > 0 and estimate < slowest]
        )

    def _preferred_or_widen(self, ranked: list[T], waited: float) -> T | None:
        """Choose a worker from `ranked`, which is in order of preference, or return None to keep the call waiting.

        The first worker is chosen if it is free and has few prompt tokens left to process. Otherwise the search widens
        to the first 2 workers, then the first 4, and so on. In each group, it looks for a free worker whose estimated
        time to first token is close to the best in that group. The longer the call has waited, the less close it needs
        to be.
        """
        if (
            ranked[0].free > 0
            and self._state.prefill.times_to_first_token([ranked[0].address], 0)[0] <= _MAX_PREFERRED_BACKLOG_SECONDS
        ):
            return ranked[0]
        bands = (ranked[: 2 << doublings] for doublings in range(len(ranked).bit_length()))
        return next((worker for band in bands if (worker := self._wait_and_widen(band, waited))), None)

    def _ranked(self, workers: Sequence[T]) -> list[T]:
        """Return the workers in order of preference for this prompt, by weighted rendezvous hashing.

        The hash key is the session id that identifies the prompt's conversation or, if there is none, the prompt's
        text. Prompts with the same session id therefore get the same order, and tend to reach the same instance. An
        instance that processes prompts faster has a higher weight. Weights are rounded to powers of two, because
        otherwise every new speed measurement would move some conversations to another instance.
        """
        rates = [self._state.prefill.reliable_rate(worker.address) for worker in workers]
        median_rate = median([rate for rate in rates if rate] or [1.0])
        scores = {
            worker.address: self._hash_score(self._key, worker)
            / (2 ** math.trunc(math.log2(rate / median_rate)) if rate else 1)
            for worker, rate in zip(workers, rates, strict=True)
        }
        return sorted(workers, key=lambda worker: scores[worker.address])

    def _longest_prefix(self, free: list[T], calls: int, instances: int) -> T:
        """Choose the free worker that is likely to have the longest prefix of the prompt in its KV cache.

        The candidates are the free workers whose load is near or below the mean. If there are none, the least loaded
        free worker is chosen.

        If no candidate has received any prefix of the prompt, one is chosen by hashing the prompt's start. Every
        replica of this service computes the same hash. Prompts with a new prefix therefore reach the same worker, even
        before the replicas have told each other where they sent that prefix.
        """
        bound = math.ceil(_MAX_LOAD_OVER_MEAN * calls / instances)
        under_bound = {worker.address.instance: worker for worker in free if worker.load < bound}
        if not under_bound:
            return min(free, key=lambda worker: worker.load)
        if holders := self._state.prefixes.with_longest_prefix(self._prefixes, under_bound):
            return min((under_bound[instance] for instance in holders), key=lambda worker: worker.load)
        return min(under_bound.values(), key=lambda worker: self._hash_score(b"%d" % self._prefixes[0], worker))

    def _hash_score(self, key: bytes, worker: RoutableWorker) -> float:
        """Return a worker's rendezvous hashing score for `key`. The worker with the lowest score is preferred.

        Every replica of this service computes the same score. To weight the workers, divide each score by its worker's
        weight. Because the scores are exponentially distributed, each worker then gets a share of the keys that is
        proportional to its weight.

        This object caches the scores without regard to `key`, so it must always be given the same `key`.
        """
        instance = worker.address.instance
        if instance not in self._scores:
            digest = hashlib.blake2b(f"{self._pool}\0{instance}\0".encode() + key, digest_size=6).digest()
            self._scores[instance] = -math.log((int.from_bytes(digest) + 0.5) / 2**48)
        return self._scores[instance]
