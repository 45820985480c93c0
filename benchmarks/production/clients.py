"""The soak's well-behaved clients, and their totals of what they saw."""

import asyncio
from collections import Counter

import aiohttp
import orjson

from benchmarks.production.traffic import Errand, Json
from tierserve.bench.client import Target

FAULTS = ("5xx", "hung", "cut off", "wrong status")
LAST_EVENTS = ("response.completed", "response.incomplete", "message_stop")
BACKGROUND_TIMEOUT = aiohttp.ClientTimeout(900)  # such work waits for spare time, and the soak leaves little
SHOWN = 3  # of each kind of fault


def session_for(target: Target) -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(target.timeout))


def note(seen: Counter[str], fault: str, details: str) -> None:
    seen[fault] += 1
    if seen[fault] <= SHOWN:
        print(f"{fault}: {details}")


async def send(session: aiohttp.ClientSession, target: Target, errand: Errand, seen: Counter[str]) -> None:
    seen.update(["requests", errand.kind, errand.route])
    seen["with tools"] += b'"tools"' in errand.body
    patience, headers = asyncio.timeout(errand.patience), {"Content-Type": "application/json"}
    url, limit = target.route(errand.route), BACKGROUND_TIMEOUT if b'"priority"' in errand.body else session.timeout
    try:
        async with patience, session.post(url, data=errand.body, headers=headers, timeout=limit) as response:
            await _read(errand, response, seen)
    except TimeoutError:
        if not patience.expired():
            note(seen, "hung", repr(errand.body[:500]))
    except aiohttp.ClientError as error:
        note(seen, "cut off", f"{errand.body[:500]!r} got {error!r}")


async def _read(errand: Errand, response: aiohttp.ClientResponse, seen: Counter[str]) -> None:
    if errand.kind == "abandoned" and response.ok:
        await response.content.readany()
        response.close()
        return
    data = await response.read()
    if response.status not in ((400, 404) if errand.kind == "malformed" else (200, 429)):
        fault = "5xx" if response.status >= 500 else "wrong status"
        note(seen, fault, f"{errand.body[:500]!r} got {response.status} {data[:500]!r}")
    elif response.status == 429 and errand.kind == "good":
        request = orjson.loads(errand.body)
        prompt = request.get("prompt")
        prompts = len(prompt) if isinstance(prompt, list) and isinstance(prompt[0], str) else 1
        seen["refused choices"] += prompts * request.get("n", 1)
    elif response.content_type == "text/event-stream":
        lines = [line.removeprefix(b"data: ") for line in data.splitlines() if line.startswith(b"data: ")]
        events = [orjson.loads(line) for line in lines if line != b"[DONE]"]
        ended = events and (lines[-1] == b"[DONE]" or events[-1].get("type") in LAST_EVENTS)
        if not ended or any("error" in event for event in events):
            note(seen, "cut off", f"{errand.body[:500]!r} ended with {data[-500:]!r}")
        for event in events:
            _tally(event.get("response", event), seen)
    elif response.ok:
        _tally(orjson.loads(data), seen)


def _tally(message: Json, seen: Counter[str]) -> None:
    for choice in message.get("choices", [message]):
        if routing := choice.get("routing"):
            seen["answered choices"] += 1
            seen["budgets met"] += routing["budget_met"] is True
            seen["budgets missed"] += routing["budget_met"] is False
    match message.get("usage"):
        case {
            "prompt_tokens": prompt,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens": written,
        }:
            pass
        case {"input_tokens": prompt, "input_tokens_details": {"cached_tokens": cached}, "output_tokens": written}:
            pass
        case {"input_tokens": uncached, "cache_read_input_tokens": cached, "output_tokens": written}:
            prompt = uncached + cached
        case _:
            return
    seen.update({"prompt tokens": prompt, "cached prompt tokens": cached, "generated tokens": written})
