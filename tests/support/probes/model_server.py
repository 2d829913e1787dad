"""A fake model server that implements OpenAI's API, built on the test function in `probe.py`.

A test controls the response by putting instructions in the request's `test` field. If the instructions must not count
as prompt tokens, the test puts them in `metadata` instead. The server logs each request in its `journal` file, tagged
with the request's `user` field.
"""

import json
import os
import time
from pathlib import Path

from probe import Probe, Server, note

USAGE = {"prompt_tokens": 11, "completion_tokens": 29, "total_tokens": 40}
WORDS = ["Grüße ", "aus ", "東京"]


class ModelServer(Probe):
    def handle_call(self):
        if "nvcf-reqid" not in self.headers:
            self.reply(b"")
            return
        raw = b"".join(self.pieces())
        self.payload = json.loads(raw) if raw.startswith(b"{") else {}
        tag, test = self.payload.get("user"), self.payload.get("test") or self.payload.get("metadata", {})
        headers = [[name.lower(), value] for name, value in self.headers.items()]
        note("began", tag=tag, target=self.path, raw=raw[:10_000].decode("latin-1"), size=len(raw), headers=headers)
        try:
            self.generate(test)
        except ConnectionError:
            note("closed", tag=tag)
            self.close_connection = True

    def send_headers(self, status, headers):
        self.send_response(status)
        for name, value in {"Transfer-Encoding": "chunked", "X-Pid": os.getpid(), **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def generate(self, test):
        if test.get("hold") == "head":
            self.wait_for("go")
        if "status" in test and test.get("pid", os.getpid()) == os.getpid():
            self.send_headers(test["status"], {"Content-Type": "text/event-stream"} | test.get("headers", {}))
            pieces = [test["body"].encode()] if test.get("body") else []
            pieces += [text.encode() * count for text, count in test.get("repeated", ())]
        elif self.payload.get("stream"):
            self.send_headers(200, {"Content-Type": "text/event-stream"})
            pieces = self.response_events() if self.path == "/v1/responses" else self.chunks()
        else:
            self.send_headers(200, {"Content-Type": "application/json"})
            results = {"choices": [{"index": 0, "text": "".join(WORDS)}], "data": [{"embedding": [0.5], "index": 0}]}
            pieces = [json.dumps({"model": self.payload.get("model"), "usage": USAGE} | results).encode()]
        if split_at := test.get("cut"):
            whole = b"".join(pieces)
            self.chunk(whole[:split_at])
            time.sleep(0.005)  # Pause, so that the worker receives the two halves in separate reads.
            pieces = [whole[split_at:]]
        for piece in pieces:
            self.chunk(piece)
            if test.get("hold") == "stream":
                self.wait_for("go")
            if test.get("drop"):
                self.close_connection = True
                return
        self.chunk(b"")

    def chunks(self):
        parts = [{"text": it} if self.path == "/v1/completions" else {"delta": {"content": it}} for it in WORDS]
        chunks = [{"choices": [{"index": 0, **part}]} for part in parts]
        chunks[-1]["choices"][0]["finish_reason"] = "stop"
        if self.payload.get("stream_options", {}).get("include_usage"):
            chunks.append({"choices": [], "usage": USAGE})
        for chunk in chunks:
            yield event({"id": "c", "object": "chat.completion.chunk", "model": self.payload["model"]} | chunk)
        yield b"data: [DONE]\n\n"

    def response_events(self):
        for word in WORDS:
            yield b"event: response.output_text.delta\n" + event({"type": "response.output_text.delta", "delta": word})
        output = [{"type": "message", "content": [{"type": "output_text", "text": "".join(WORDS)}]}]
        response = {
            "model": self.payload["model"],
            "output": output,
            "usage": {"input_tokens": 11, "output_tokens": 29},
        }
        yield event({"type": "response.completed", "response": response})


def event(data):
    return b"data: %b\n\n" % json.dumps(data, ensure_ascii=False).encode()


if Path("broken").exists():
    raise SystemExit("weights are missing")
Server(("127.0.0.1", int(os.environ["PORT"])), ModelServer).serve_forever()
