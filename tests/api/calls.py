"""Short ways to call a server."""

import json
import socket
from contextlib import contextmanager

from tests.serving import SHELL, serving

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
TIERS = ["low", "medium", "high", "extra", "max"]
VOCAB_SIZE, CONTEXT, END_OF_TEXT = 272, 256, 256  # the golden supernet's; its ids below 256 are bytes
HELLO = [{"role": "user", "content": "Hello"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Today's weather", "parameters": CITY}


def scripted_server(*flags, model=SHELL, **options):
    return serving(model, *flags, command=["tests.api.scripted"], **options)


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def complete(server, route=COMPLETIONS, headers=None, **body):
    response = server.http.post(route, json=body, headers=headers)
    assert response.status_code == 200, response.text
    return strict_json(response.text)


def choice(server, route=COMPLETIONS, headers=None, **body):
    return complete(server, route, headers, **body)["choices"][0]


def events(text):
    *chunks, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(chunk.startswith("data: {") and "\n" not in chunk for chunk in chunks)
    return [strict_json(chunk.removeprefix("data: ")) for chunk in chunks]


def named_events(text):
    """Of Responses and Messages, where an event's name is its type."""
    *chunks, rest = text.split("\n\n")
    names, data = zip(*(chunk.split("\n") for chunk in chunks), strict=True)
    parsed = [strict_json(line.removeprefix("data: ")) for line in data]
    assert (rest, list(names)) == ("", [f"event: {event['type']}" for event in parsed])
    return parsed


def stream(server, route=COMPLETIONS, **body):
    response = server.http.post(route, json=body | {"stream": True})
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    return events(response.text)


def error(response, status):
    assert response.status_code == status, response.text
    fields = strict_json(response.text)["error"]
    assert fields.keys() >= {"message", "type", "param", "code"}
    return fields


@contextmanager
def unread(server, **body):
    """Sends a request and reads nothing. The socket closes at the end of the block."""
    content = json.dumps(body).encode()
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        head = f"POST {COMPLETIONS} HTTP/1.1\r\nhost: test\r\ncontent-length: {len(content)}\r\n\r\n"
        connection.sendall(head.encode() + content)
        yield connection


@contextmanager
def paused(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()
