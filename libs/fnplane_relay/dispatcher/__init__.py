"""The caller's side of the relay, which queues calls and sends them to workers that have a free slot."""

from fnplane_relay.dispatcher.call import Call, Steering
from fnplane_relay.dispatcher.hub import Dispatcher
from fnplane_relay.dispatcher.laden import Attachment, LadenCall
from fnplane_relay.dispatcher.lane import Peer
from fnplane_relay.dispatcher.polls import Busy, Poll, Polls
from fnplane_relay.dispatcher.queue import QueueLimits

__all__ = ["Attachment", "Busy", "Call", "Dispatcher", "LadenCall", "Peer", "Poll", "Polls", "QueueLimits", "Steering"]
