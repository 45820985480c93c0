"""A small OpenAI-compatible server that is not tierserve. A call's fields tell it how to misbehave."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Stranger(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bodies = []
        self.changed = threading.Condition()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        found = self.path == "/v1/models"
        self.reply(200 if found else 404, "application/json", json.dumps({"data": [{"id": "stranger"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.changed:
            self.server.bodies.append(body)
            self.server.changed.notify_all()
            if not self.server.changed.wait_for(lambda: len(self.server.bodies) >= body.get("wait_for", 0), 20):
                return
        if "reply" in body:
            self.reply(*body["reply"])
            return
        count = body["max_tokens"]
        piece = {"delta": {"content": "a"}} if "chat" in self.path else {"text": "a"}
        if body.get("stream"):
            events = [{"choices": [{**piece, "finish_reason": None}]}] * count
            events.append({"choices": [{"finish_reason": "length"}]})
            lines = [": hello", *(f"data: {json.dumps(event)}" for event in events), "data: [DONE]"]
            self.reply(200, "text/event-stream", "".join(f"{line}\r\n\r\n" for line in lines))
        else:
            whole = {"choices": [{**piece, "finish_reason": "length"}], "usage": {"completion_tokens": count}}
            self.reply(200, "application/json", json.dumps(whole))

    def reply(self, status, kind, text):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def stranger():
    with Stranger() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
