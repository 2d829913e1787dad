"""The dispatcher, which queues function calls and sends them to workers over the message bus.

A call is sent when a worker has a free slot, that is, capacity for one more concurrent call.
"""

from fnplane_relay.dispatcher.asset_call import AssetCall, AssetSource
from fnplane_relay.dispatcher.call import BalancingPolicy, Call
from fnplane_relay.dispatcher.dispatcher import Dispatcher
from fnplane_relay.dispatcher.polls import CallRefused, Poll, PollClient
from fnplane_relay.dispatcher.queue import QueueLimits
from fnplane_relay.dispatcher.worker_state import WorkerState

__all__ = [
    "AssetCall",
    "AssetSource",
    "BalancingPolicy",
    "Call",
    "CallRefused",
    "Dispatcher",
    "Poll",
    "PollClient",
    "QueueLimits",
    "WorkerState",
]
