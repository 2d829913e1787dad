"""The program of the drill's HTTP function and of its LLM function."""

import json
import os
import select
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import journal


def completion(field, content, finish_reason):
    choice = {"index": 0, field: {"role": "assistant", "content": content}, "finish_reason": finish_reason}
    return json.dumps({"id": "drill", "created": 1, "model": "drill", "choices": [choice]})


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.send_whole("text/plain", "")

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        id, is_chat = self.headers["x-call"], self.path == "/v1/chat/completions"
        streams = json.loads(body).get("stream") if is_chat else "x-stream" in self.headers
        first, last = journal.halves(id)
        if is_chat:
            first = f"data: {completion('delta', first, None)}\n\n"
            last = f"data: {completion('delta', last, 'stop')}\n\ndata: [DONE]\n\n"
        with journal.running(id, self.headers["nvcf-invocation-region"], lambda: self.disconnects_within(0)):
            if streams:
                self.send_head("text/event-stream" if is_chat else "text/plain", "Transfer-Encoding", "chunked")
                self.send_chunk(first)
            self.disconnects_within(float(self.headers["x-seconds"]))
        if streams:
            self.send_chunk(last)
            self.send_chunk("")
        elif is_chat:
            self.send_whole("application/json", completion("message", id, "stop"))
        else:
            self.send_whole("text/plain", id)

    def disconnects_within(self, seconds):
        poll = select.poll()
        poll.register(self.connection, select.POLLRDHUP)
        return bool(poll.poll(seconds * 1000))

    def send_head(self, content_type, *framing):
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header(*framing)
        self.end_headers()

    def send_whole(self, content_type, text):
        self.send_head(content_type, "Content-Length", str(len(text)))
        self.wfile.write(text.encode())

    def send_chunk(self, text):
        self.wfile.write(f"{len(text):x}\r\n{text}\r\n".encode())


ThreadingHTTPServer.request_queue_size = 128
ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
