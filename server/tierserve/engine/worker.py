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
from tierserve.engine.protocol import Abort, Frames, Relaunch, Stepper, Submit, Update, Verdict, frame
from tierserve.errors import InvalidRequest, TierserveError
from tierserve.scheduling.messages import Report, Request

log = logging.getLogger("tierserve.engine")

QUOTE_INTERVAL = 0.2  # also how often an idle engine shows that it is alive


def run(engine: Stepper, link: socket.socket) -> NoReturn:
    """Ends with a ConnectionError when the parent hangs up."""
    frames = Frames()
    quotes_due = 0.0

    def interrupted() -> bool:
        return bool(select.select([link], [], [], 0)[0])

    while True:
        verdicts = []
        commands = _receive(link, frames, 0 if engine.busy else max(quotes_due - time.monotonic(), 0))
        for command in commands:
            if isinstance(command, Submit):
                verdicts.append((command.requests[0].id, _judge(engine, command.requests)))
            else:
                engine.abort(command.request, command.answered)
        if verdicts:  # a refusal must not wait for the step
            link.sendall(frame(Update(engine.load(), verdicts)))

        report = engine.step(interrupted) if engine.busy or commands else Report()
        update = Update(engine.load(), report=report)
        if (now := time.monotonic()) >= quotes_due:
            update.quotes, quotes_due = engine.quotes(), now + QUOTE_INTERVAL
        link.sendall(frame(update))


def _receive(link: socket.socket, frames: Frames, patience: float) -> list[Submit | Abort]:
    commands: list[Submit | Abort] = []
    while select.select([link], [], [], patience)[0]:
        if not (data := link.recv(1 << 18)):
            raise ConnectionResetError
        commands += frames.feed(data)
        if not frames.partial:
            break
    return commands


def _judge(engine: Stepper, requests: list[Request]) -> Verdict:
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
    link = socket.socket(fileno=int(sys.argv[1]))
    set_up, launch = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    set_up()
    try:
        engine, description = launch()
        with suppress(ConnectionError):
            link.sendall(frame(description))
            grammar.prepare(description.vocabulary)
            freeze_heap()
            link.sendall(frame(Update(engine.load(), quotes=engine.quotes())))
            run(engine, link)
    except Relaunch as relaunch:
        link.sendall(frame(relaunch))
    except TierserveError as error:
        link.sendall(frame(TierserveError(str(error))))
    except Exception as error:
        log.exception("The engine failed")
        link.sendall(frame(TierserveError(f"The engine failed with {type(error).__name__}: see the log.")))


if __name__ == "__main__":
    main()
