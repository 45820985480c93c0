"""The engine's own process: take commands, step, report. `process.py` starts it."""

import logging
import os
import pickle
import select
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import NoReturn

from tierserve.engine import grammar
from tierserve.engine.garbage_collection import freeze_heap
from tierserve.engine.protocol import Abort, Decoder, EngineInterface, Relaunch, Submit, SubmitResult, Update, encode
from tierserve.errors import InvalidRequest, TierserveError
from tierserve.scheduling.messages import Report, Request

log = logging.getLogger("tierserve.engine")

QUOTE_INTERVAL = 0.2  # also how often an idle engine shows that it is alive


def run(engine: EngineInterface, parent: socket.socket) -> NoReturn:
    """Ends with a ConnectionError when the parent hangs up."""
    decoder = Decoder()
    quotes_due = 0.0

    def interrupted() -> bool:
        return bool(select.select([parent], [], [], 0)[0])

    while True:
        submit_results = []
        commands = _receive(parent, decoder, 0 if engine.busy else max(quotes_due - time.monotonic(), 0))
        for command in commands:
            if isinstance(command, Submit):
                submit_results.append((command.requests[0].id, _submit(engine, command.requests)))
            else:
                engine.abort(command.request, command.answered)
        if submit_results:  # a refusal must not wait for the step
            parent.sendall(encode(Update(engine.load(), submit_results)))

        report = engine.step(interrupted) if engine.busy or commands else Report()
        update = Update(engine.load(), report=report)
        if (now := time.monotonic()) >= quotes_due:
            update.quotes, quotes_due = engine.quotes(), now + QUOTE_INTERVAL
        parent.sendall(encode(update))


def _receive(parent: socket.socket, decoder: Decoder, timeout: float) -> list[Submit | Abort]:
    commands: list[Submit | Abort] = []
    while select.select([parent], [], [], timeout)[0]:
        if not (data := parent.recv(1 << 18)):
            raise ConnectionResetError
        commands += decoder.feed(data)
        if not decoder.partial:
            break
    return commands


def _submit(engine: EngineInterface, requests: list[Request]) -> SubmitResult:
    try:
        return engine.submit(requests)
    except InvalidRequest as error:
        return error
    except Exception:
        log.exception("A request could not be admitted")
        return TierserveError("The engine could not admit this request.")


def _exit_with_parent() -> NoReturn:
    """The parent holds the other end of standard input, so it closes however the parent dies."""
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    # A terminal or a service manager signals the whole group, and the parent needs us in order to drain.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    parent = socket.socket(fileno=int(sys.argv[1]))
    set_up, launch = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    set_up()
    try:
        engine, description = launch()
        with suppress(ConnectionError):
            parent.sendall(encode(description))
            grammar.prepare(description.vocabulary)
            freeze_heap()
            parent.sendall(encode(Update(engine.load(), quotes=engine.quotes())))
            run(engine, parent)
    except Relaunch as relaunch:
        parent.sendall(encode(relaunch))
    except TierserveError as error:
        parent.sendall(encode(TierserveError(str(error))))
    except Exception as error:
        log.exception("The engine failed")
        parent.sendall(encode(TierserveError(f"The engine failed with {type(error).__name__}: see the log.")))


if __name__ == "__main__":
    main()
