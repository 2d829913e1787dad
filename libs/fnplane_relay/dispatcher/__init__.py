"""The callers' end of the relay."""

from fnplane_relay.dispatcher.call import Call
from fnplane_relay.dispatcher.hub import Dispatcher
from fnplane_relay.dispatcher.polls import Busy, Poll, Polls
from fnplane_relay.dispatcher.queue import QueueLimits

__all__ = ["Busy", "Call", "Dispatcher", "Poll", "Polls", "QueueLimits"]
