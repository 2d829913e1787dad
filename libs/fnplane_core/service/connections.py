"""Closing the connections of clients that stall. uvicorn would wait for ever for a head, a body or a reader."""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_MOST_HEAD_BYTES = 1024 * 1024
_GOODBYE_SECONDS = 1


class Connection(HttpToolsProtocol):
    _received = 0
    _drains = 0
    _head_bytes = 0
    _last_seen: object = None
    _stalled_seconds = 0

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        super().data_received(data)
        self._head_bytes = self._head_bytes + len(data) if self._is_between_requests else 0
        if self._head_bytes > _MOST_HEAD_BYTES and not (self.cycle and self.cycle.more_body):
            self.transport.abort()

    def resume_writing(self) -> None:
        self._drains += 1
        super().resume_writing()

    def shutdown(self) -> None:
        super().shutdown()
        if self.timeout_keep_alive_task and not self.transport.get_write_buffer_size():
            # Closing TLS waits for the client's goodbye, which one that is not using the connection never sends.
            self.loop.call_later(_GOODBYE_SECONDS, self.transport.abort)

    def watch(self, patience: int) -> None:
        """Call once a second."""
        progress = self._progress()
        self._stalled_seconds = self._stalled_seconds + 1 if progress is not None and progress == self._last_seen else 0
        self._last_seen = progress
        if self._stalled_seconds >= patience:
            self.transport.abort()

    @property
    def _is_between_requests(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _progress(self) -> object:
        """A value that changes when the client does what is being waited for, or None if it owes nothing."""
        if unsent := self.transport.get_write_buffer_size():
            return "reading", unsent, self._drains
        if self._is_between_requests:
            # A head has that long in all, however it trickles in. An idle connection has uvicorn's own timer.
            return None if self.timeout_keep_alive_task else ("head", id(self.cycle))
        return ("body", self._received) if self.cycle.more_body and not self.flow.read_paused else None
