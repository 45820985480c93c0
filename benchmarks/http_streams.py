"""Whether the HTTP side keeps up with a GPU: 256 clients stream from a stand-in engine that computes nothing.

Each client sends 128 ids, reads 128 tokens and starts again, while /metrics is scraped as often as a gateway does.
"""

import argparse
import asyncio
import json
import random
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from http.client import HTTPConnection
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import uvloop

from benchmarks.harness import Server, free_port, launch, machine

MODEL = "random:shell-375m-906m"
TOKENS = 128
SCRAPE_INTERVAL = 0.05
TIERS = ("low", "medium", "high", "extra", "max")


class Client(asyncio.Protocol):
    """Counts events without parsing them, since the load generator shares the machine. It checks each total."""

    def __init__(self, tier: str) -> None:
        self.tier = tier
        self.tokens = 0
        self.faults = 0
        self._response = bytearray()

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        self._ask()

    def data_received(self, data: bytes) -> None:
        self._response += data
        if self._response.endswith(b"\r\n0\r\n\r\n"):
            self.tokens += (count := self._response.count(b'"choices":[{'))
            self.faults += count != TOKENS or b"data: [DONE]" not in self._response
            self._response.clear()
            self._ask()

    @property
    def received(self) -> int:
        return self.tokens + self._response.count(b'"choices":[{')

    def _ask(self) -> None:
        prompt = random.choices(range(1, 50_000), k=TOKENS)
        body = json.dumps({"prompt": prompt, "max_tokens": TOKENS, "tier": self.tier, "stream": True}).encode()
        head = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n" % len(body)
        self.transport.write(head + body)


def scrape(port: int, seconds: float) -> list[float]:
    connection = HTTPConnection("127.0.0.1", port)
    times, end = [], time.monotonic() + seconds
    while (began := time.monotonic()) < end:
        connection.request("GET", "/metrics")
        connection.getresponse().read()
        times.append(time.monotonic() - began)
        time.sleep(SCRAPE_INTERVAL)
    return times


async def measure(server: Server, count: int, step: float, seconds: float) -> dict[str, float]:
    loop, clients = asyncio.get_running_loop(), []
    for index in range(count):  # spread over one answer's time, as real clients are
        _, client = await loop.create_connection(partial(Client, TIERS[index % len(TIERS)]), "127.0.0.1", server.port)
        clients.append(client)
        await asyncio.sleep(TOKENS * step / count)

    while not all(client.received for client in clients):
        await asyncio.sleep(0.1)

    def totals() -> list[float]:
        return [time.monotonic(), sum(client.received for client in clients), sum(server.process.cpu_times()[:2])]

    before = totals()
    with ProcessPoolExecutor(1, get_context("spawn")) as scraper:  # apart from the clients, as a gateway is
        scrapes = await loop.run_in_executor(scraper, scrape, server.port, seconds)
        elapsed, tokens, cpu = np.subtract(totals(), before).tolist()
    for client in clients:
        client.transport.abort()
    if any(client.faults for client in clients):
        raise RuntimeError("Some answers were not whole.")
    return {
        "tokens_per_second": round(tokens / elapsed),
        "http_cores": round(cpu / elapsed, 2),
        "http_us_per_token": round(cpu / tokens * 1e6, 1),
        "metrics_median_ms": round(float(np.median(scrapes)) * 1000, 2),
        "metrics_p99_ms": round(float(np.percentile(scrapes, 99)) * 1000, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=10, help="measured at each step time")
    parser.add_argument("--step-ms", type=float, nargs="+", default=[9, 2], help="the stand-in's step times")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    args = parser.parse_args()

    runs = []
    for step_ms in args.step_ms:
        port = free_port()
        command = [sys.executable, "-m", "benchmarks.stand_in", MODEL, "--port", port, "--step-ms", step_ms]
        with launch(command, port) as server:
            figures = uvloop.run(measure(server, args.clients, step_ms / 1000, args.seconds))
        runs.append({"step_ms": step_ms, "engine_ceiling": round(args.clients / step_ms * 1000), **figures})
        print("  ".join(f"{name} {value:,}" for name, value in runs[-1].items()))
    if args.json:
        args.json.write_text(json.dumps({"machine": machine(), "clients": args.clients, "runs": runs}, indent=2))


if __name__ == "__main__":
    main()
