"""Serve a ladder of models, or a supernet, over HTTP, with OpenAI's and Anthropic's APIs."""

from __future__ import annotations

import argparse
import errno
import ipaddress
import json
import logging
import os
import re
import resource
import socket
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, get_args

from tierserve.api.http.limits import Timeouts
from tierserve.api.operations.log_relay import relay_output
from tierserve.cli.options import Number, OneOf, add_engine_arguments, add_input_arguments, setting, switch
from tierserve.cli.table import table
from tierserve.engine.config import EngineConfig
from tierserve.engine.launch import Launch
from tierserve.engine.process import EngineProcess
from tierserve.engine.protocol import Launcher
from tierserve.errors import TierserveError
from tierserve.logs import configure_logging
from tierserve.scheduling.budget import Budget
from tierserve.scheduling.drafting import Speculate
from tierserve.serving.input_settings import InputSettings
from tierserve.serving.limits import MAX_BUDGET_MS

if TYPE_CHECKING:
    from tierserve.api.service import LoadedState

log = logging.getLogger("tierserve.api")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Each flag can also be set in the environment: --kv-cache-mb as TIERSERVE_KV_CACHE_MB, and so on."
    group = parser.add_argument_group("access")
    setting(group, "--host", "the address to listen on; 0.0.0.0 opens it to other machines", default="127.0.0.1")
    setting(group, "--port", "the port to listen on; 0 takes a free one", Number(int, 0, 65535), default=8000)
    setting(group, "--api-key", "the key that clients must send, or several, separated by commas", _keys, metavar="KEY")
    about = "the web origins whose pages may call the server, separated by commas, or * for all"
    setting(group, "--cors-origins", about, _origins, metavar="ORIGINS")
    setting(group, "--served-model-name", "the model's name in requests", unset="its own name", metavar="NAME")

    group = parser.add_argument_group("tiers, budgets and the queue")
    budget = Number(float, 0.001, MAX_BUDGET_MS, "MS")
    setting(group, "--default-tier", "for a request with no tier and no budget", unset="the top one", metavar="TIER")
    setting(group, "--default-ttft-budget-ms", "time to the first token, for a request with no budget", budget)
    setting(group, "--default-tpot-budget-ms", "time per later token, for a request with no budget", budget)
    setting(group, "--max-running", "choices computed at once", Number(int, 1), default=EngineConfig.max_running)
    setting(group, "--max-queue", "choices that may wait; more get 429", Number(int, 0), default=EngineConfig.max_queue)
    switch(group, "--no-calibrate", "start without timing steps; the first forecasts are then rough")

    group = add_engine_arguments(parser)
    about = "draft tokens with a lower tier or from the request's own text; auto does so only while it is faster"
    setting(group, "--speculate", about, OneOf(*get_args(Speculate)), default="auto")
    switch(group, "--no-prefix-cache", "compute every prompt afresh")

    add_input_arguments(parser)

    group = parser.add_argument_group("operation")
    seconds = Number(float, 0, metavar="SECONDS")
    setting(group, "--drain-delay", "after SIGTERM, how long to fail /ready yet still take work", seconds, default=0)
    setting(group, "--drain-timeout", "how long requests then have to finish", seconds, default=45)
    engine_seconds = Number(float, 1, metavar="SECONDS")
    setting(group, "--engine-timeout", "exit if one step takes longer than this", engine_seconds, default=30)
    client_seconds = Number(float, 0.1, metavar="SECONDS")
    about = "how long a client has to send a request's URL and headers"
    setting(group, "--header-timeout", about, client_seconds, default=Timeouts.header)
    about = "how long a client has to send a body, and may leave a response unread"
    setting(group, "--body-timeout", about, client_seconds, default=Timeouts.body)
    about = "how long a connection is kept between requests"
    setting(group, "--keep-alive-timeout", about, client_seconds, default=Timeouts.keep_alive)
    setting(group, "--log-format", "how to write the log", OneOf("text", "json"), default="text")
    levels = OneOf("debug", "info", "warning", "error")
    setting(group, "--log-level", "info logs a line for each request", levels, default="info")
    about = "send OpenTelemetry traces here, such as http://localhost:4318/v1/traces"
    setting(group, "--otlp-traces-endpoint", about, metavar="URL")


def run(args: argparse.Namespace) -> None:
    config = EngineConfig(
        device=args.device,
        backend=args.backend,
        dtype=args.dtype,
        threads=args.threads,
        kv_cache_mb=args.kv_cache_mb,
        max_running=args.max_running,
        max_queue=args.max_queue,
        rope_rounding=args.rope_rounding,
        speculate=args.speculate,
        prefix_cache=not args.no_prefix_cache,
        calibrate=not args.no_calibrate,
    )
    serve_engine(args, Launch(args.models, args.revision, args.tokenizer, config))


def serve_engine(args: argparse.Namespace, launch: Launcher) -> None:
    set_up_logging = partial(configure_logging, args.log_format, args.log_level)
    set_up_logging()
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads would take the engine's cores
    _allow_many_connections()
    listener = _listen(args.host, args.port)
    log_relays = relay_output()  # before the engine's process inherits the descriptors
    with listener, EngineProcess(launch, set_up_logging) as engine:
        host, port = listener.getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        log.info("Listening on %s while the model loads", url)
        if not (args.api_key or ipaddress.ip_address(host).is_loopback):
            log.warning("Whoever can reach this port can use the model. Set --api-key to require a key.")

        # Imported only now, so that the web stack loads while the other process loads torch.
        from tierserve.api.server import serve
        from tierserve.api.service import Settings
        from tierserve.serving.tiers import seconds

        settings = Settings(
            served_model_name=args.served_model_name,
            default_tier=args.default_tier,
            default_budget=Budget(
                first_token=seconds(args.default_ttft_budget_ms), per_token=seconds(args.default_tpot_budget_ms)
            ),
            input_settings=InputSettings(args.sampling_defaults, args.special_tokens_in_messages),
            cors_origins=args.cors_origins or (),
            api_keys=args.api_key or (),
            otlp_traces_endpoint=args.otlp_traces_endpoint,
            drain_delay=args.drain_delay,
            drain_timeout=args.drain_timeout,
            engine_timeout=args.engine_timeout,
            timeouts=Timeouts(args.header_timeout, args.body_timeout, args.keep_alive_timeout),
            log_relays=log_relays,
        )
        serve(listener, engine, settings, partial(_announce, args, url))


def _keys(text: str) -> tuple[str, ...]:
    if not (keys := tuple(key.strip() for key in text.split(",") if key.strip())):
        raise argparse.ArgumentTypeError("expected a key, but it is empty")
    return keys


def _origins(text: str) -> tuple[str, ...]:
    """A JSON list is taken too, as Helm writes one. Each is spelt as a browser would send it."""
    given = text.split(",")
    with suppress(ValueError):
        given = json.loads(text) if text.lstrip().startswith("[") else given
    origins = [origin for each in given if (origin := str(each).strip().lower().removesuffix("/"))]
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[\w.:\[\]-]+", origin):
            raise argparse.ArgumentTypeError(f"expected * or origins such as https://example.com:3000, not {origin!r}")
    return tuple(re.sub(r"^(http://.+):80$|^(https://.+):443$", r"\1\2", origin) for origin in origins)


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 files is less than a full queue."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))


def _listen(host: str, port: int) -> socket.socket:
    """Comes before the load, so that a port in use is found at once."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server(
            (host, port), family=family, dualstack_ipv6=host == "::" and socket.has_dualstack_ipv6()
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise TierserveError(f"Port {port} is in use. Stop what holds it, or choose another with --port.") from None
        raise TierserveError(f"Cannot listen on {host}:{port}: {error.strerror}. Check --host and --port.") from None


def _announce(args: argparse.Namespace, url: str, loaded: LoadedState) -> None:
    model, name = loaded.model, loaded.processor.served.name
    threads = f"{model.threads} thread{'s' * (model.threads > 1)}" if model.device == "cpu" else None
    tiers = model.lineup.tiers
    is_ladder = tiers[-1].rung > 0
    dtype = None if is_ladder else model.dtype  # a ladder's are in its table
    how = ", ".join(filter(None, [f"{model.backend} back end", model.instruction_set, dtype, threads]))
    summary = f"Serving {name} on {model.device} ({how}) at {url}"
    if args.log_format == "json":
        fields = {"tiers": [tier.name for tier in tiers]}
        fields |= {"models": [f"{tier.model}:{tier.dtype}" for tier in tiers]} if is_ladder else {}
        log.info(summary, extra={"fields": fields})
        return
    rows = [
        {
            "tier": tier.name,
            **({"model": tier.model, "dtype": tier.dtype} if is_ladder else {}),
            "parameters": tier.parameters,
            "loss": tier.loss,
            "ms a token": quote.per_token * 1000,
        }
        for tier, quote in zip(tiers, loaded.dispatcher.quotes, strict=True)
    ]
    lines = ["", summary, "", *(f"  {line}" for line in table(rows))]
    key = ' -H "Authorization: Bearer $KEY"' if args.api_key else ""
    body = f'{{"prompt": "Once upon a time", "tier": "{tiers[0].name}", "max_tokens": 64}}'
    lines += ["", f"Open {url} for the playground, or try:", "", f"  curl {url}/v1/completions{key} -d '{body}'", ""]
    print("\n".join(lines), flush=True)
