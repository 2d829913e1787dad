"""The caller's side of the relay, which queues calls and sends them to workers that have a free slot."""

from fnplane_relay.dispatcher.asset_call import AssetCall, AssetSource
from fnplane_relay.dispatcher.call import BalancingPolicy, Call
from fnplane_relay.dispatcher.dispatcher import Dispatcher
from fnplane_relay.dispatcher.polls import NoFreeSlot, Poll, PollClient
from fnplane_relay.dispatcher.pool import WorkerState
from fnplane_relay.dispatcher.queue import QueueLimits

__all__ = [
    "AssetCall",
    "AssetSource",
    "BalancingPolicy",
    "Call",
    "Dispatcher",
    "NoFreeSlot",
    "Poll",
    "PollClient",
    "QueueLimits",
    "WorkerState",
]
