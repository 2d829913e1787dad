"""Benchmarks the methods of routing LLM requests, on a simulated pool of model servers.

Run `python -m benchmarks.pool`. It starts no model and no server.

Each simulated server caches the blocks of prompt tokens that it has used most recently. It prefills (processes) the
uncached part of a prompt, for one prompt at a time. Each conversation uses one of many system prompts, and some of
those are far more popular than others. Callers can send a session key, which identifies their conversation to the
router. The output says which of its rows were measured with session keys.
"""

import hashlib
import heapq
import itertools
import json
import random
from collections import OrderedDict, deque
from collections.abc import Generator
from dataclasses import dataclass, field
from statistics import mean, median

from fnplane_contracts.llm import RoutingMethod
from fnplane_invocation.frontends.llm import prompts
from fnplane_invocation.frontends.llm.prefixes import GOSSIP_INTERVAL_SECONDS, PrefixIndex
from fnplane_invocation.frontends.llm.routing import LlmBalancingPolicy, RoutingState
from fnplane_relay.protocol.subjects import WorkerAddress

SERVERS, SLOTS, CALLERS, CALLS = 8, 32, 64, 5000
SYSTEM_PROMPTS, SYSTEM_TOKENS, TURN_TOKENS, MAX_TURNS = 96, 2000, 100, 4
BLOCK_TOKENS, CACHE_TOKENS = 32, 32_000
PREFILL_TOKENS_PER_SECOND, SECONDS_TO_GENERATE = 10_000, 2.0
BYTES_PER_TOKEN = 4
_RETRY_SECONDS = 0.025


@dataclass(eq=False)
class SimulatedServer:
    """A simulated model server that runs a fixed number of calls at once, and has an LRU prompt-prefix cache."""

    address: WorkerAddress
    load: int = 0
    prefill_until: float = 0.0
    call_seconds: float = 0.0
    blocks: OrderedDict[int, None] = field(default_factory=OrderedDict)

    @property
    def free(self) -> int:
        return SLOTS - self.load

    def cached_tokens(self, text: bytes) -> int:
        """Return how many leading tokens of `text` are in the simulated prefix cache, then cache all of it.

        As in vLLM, the end of a cached prompt is evicted before its beginning.
        """
        size = BLOCK_TOKENS * BYTES_PER_TOKEN
        parts = (text[start : start + size] for start in range(0, len(text) - size + 1, size))
        blocks = list(itertools.accumulate(parts, lambda before, part: hash((before, part)), initial=0))[1:]
        hits = sum(1 for _ in itertools.takewhile(self.blocks.__contains__, blocks))
        for block in reversed(blocks):
            self.blocks[block] = self.blocks.pop(block, None)
        while len(self.blocks) > CACHE_TOKENS // BLOCK_TOKENS:
            self.blocks.popitem(last=False)
        return hits * BLOCK_TOKENS


class Simulation:
    """One simulated run of an LLM routing method. The constructor runs the whole simulation."""

    def __init__(self, method: RoutingMethod, *, replicas: int = 1, sessions: bool = False, calls: int = CALLS) -> None:
        random.seed(0)  # The router uses the global random generator.
        self.now = 0.0
        self.servers = [
            SimulatedServer(WorkerAddress("version", f"instance-{number}", "boot")) for number in range(SERVERS)
        ]
        self.tokens = self.cached = 0
        self.first_token_seconds: list[float] = []
        self._method, self._sessions = method, sessions
        pending_updates: deque[tuple[float, list[int], str]] = deque()
        routers = [
            RoutingState(
                PrefixIndex(),
                lambda *update: pending_updates.append((self.now + GOSSIP_INTERVAL_SECONDS, *update)),
                clock=lambda: self.now,
            )
            for _ in range(replicas)
        ]
        self._routers = itertools.cycle(routers)
        due = [(0.0, number, self._caller(random.Random(number))) for number in range(CALLERS)]
        while len(self.first_token_seconds) < calls:
            self.now, number, caller = heapq.heappop(due)
            while pending_updates and pending_updates[0][0] <= self.now:
                _, prefixes, instance = pending_updates.popleft()
                for router in routers:
                    router.prefixes.record(prefixes, instance)
            heapq.heappush(due, (self.now + next(caller), number, caller))

    @property
    def hit_rate(self) -> float:
        """The fraction of all prompt tokens that were found in a cache."""
        return self.cached / self.tokens

    @property
    def load_imbalance(self) -> float:
        """How unevenly calls were spread over the servers, where 1 is perfectly even.

        It is the mean number of calls in flight on the busiest server, divided by the mean for all servers.
        """
        loads = [server.call_seconds for server in self.servers]
        return max(loads) / mean(loads)

    def _caller(self, rng: random.Random) -> Generator[float, None, None]:
        """Simulate one caller's conversations.

        Whenever the caller has to wait, this generator yields the length of the wait in simulated seconds.
        """
        popularity = [1 / rank**0.7 for rank in range(1, SYSTEM_PROMPTS + 1)]
        while True:
            (topic,) = rng.choices(range(SYSTEM_PROMPTS), popularity)
            system = "You are a helpful assistant. " * 4 + _random_text(topic, SYSTEM_TOKENS)
            messages, session = [{"role": "system", "content": system}], str(rng.random())
            for _ in range(rng.randint(1, MAX_TURNS)):
                yield rng.expovariate(1)
                messages.append({"role": "user", "content": _random_text(rng.random(), TURN_TOKENS)})
                body = {"model": "m", "messages": messages} | ({"prompt_cache_key": session} if self._sessions else {})
                yield from self._call(json.dumps(body).encode(), rng.expovariate(1 / SECONDS_TO_GENERATE))
                messages.append({"role": "assistant", "content": _random_text(rng.random(), TURN_TOKENS)})

    def _call(self, body: bytes, generation_seconds: float) -> Generator[float, None, None]:
        """Simulate one call, from its routing to its last token.

        Whenever the call has to wait, this generator yields the length of the wait in simulated seconds.
        """
        prompt, arrived = (
            prompts.parse_prompt(prompts.OpenAiEndpoint.CHAT, body, prompts.parse_fields(body)[0], "m", b""),
            self.now,
        )
        policy = LlmBalancingPolicy(next(self._routers), self._method, "pool", prompt)
        while not ((server := policy.choose(self.servers, self.now - arrived)) and server.free):
            yield _RETRY_SECONDS
        policy.on_offered(server)
        server.load, started = server.load + 1, self.now
        tokens, cached = len(prompt.prefix) // BYTES_PER_TOKEN, server.cached_tokens(prompt.prefix)
        self.tokens, self.cached = self.tokens + tokens, self.cached + cached
        server.prefill_until = max(server.prefill_until, self.now) + (tokens - cached) / PREFILL_TOKENS_PER_SECOND
        yield server.prefill_until - self.now
        policy.on_first_token()
        self.first_token_seconds.append(self.now - arrived)
        yield generation_seconds
        server.load -= 1
        server.call_seconds += self.now - started


def _random_text(seed: float, tokens: int) -> str:
    return hashlib.shake_128(str(seed).encode()).hexdigest(tokens * BYTES_PER_TOKEN // 2)


def main() -> None:
    runs = {method.value: Simulation(method) for method in RoutingMethod}
    runs["prefix-aware, through 3 replicas"] = Simulation(RoutingMethod.PREFIX_AWARE, replicas=3)
    for method in (RoutingMethod.PULSAR, RoutingMethod.PULSAR_WAIT_AND_WIDEN):
        runs[f"{method}, callers name sessions"] = Simulation(method, sessions=True)
    print("| Simulated pool of 8 | Prompt tokens cached | over random | Busiest over mean load | Median first token |")
    print("|---|---|---|---|---|")
    for name, run in runs.items():
        columns = f"{run.hit_rate:.0%} | {run.hit_rate / runs['random'].hit_rate:.2f} | {run.load_imbalance:.2f}"
        print(f"| {name} | {columns} | {median(run.first_token_seconds) * 1000:.0f} ms |")


if __name__ == "__main__":
    main()
