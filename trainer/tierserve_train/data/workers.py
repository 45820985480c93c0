"""Spreads tokenizing over processes. Threads would not do: a chat template is Python, and holds the GIL."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from typing import Any, TypeVar

from tierserve_train.data.errors import DataError

Task = TypeVar("Task")
Result = TypeVar("Result")

FEW_TASKS = 8  # up to this many are done in this process, which is faster than starting workers
AHEAD = 2  # tasks that wait for each worker; this is what bounds the memory

_work: Callable[[Any], Any]  # in a worker


def in_order(make: Callable[[], Callable[[Task], Result]], tasks: Iterable[Task], workers: int) -> Iterator[Result]:
    """`map(make(), tasks)`, with one `make()` in each worker."""
    tasks = iter(tasks)
    first = list(islice(tasks, FEW_TASKS + 1))
    if len(first) <= FEW_TASKS:
        yield from map(make(), first)
        return
    context = multiprocessing.get_context("spawn")  # neither the tokenizer's threads nor CUDA survive a fork
    pool, pending = ProcessPoolExecutor(workers, context, _start, (make,)), deque[Future[Result]]()
    try:
        for task in chain(first, tasks):
            pending.append(pool.submit(_run, task))
            if len(pending) > AHEAD * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    except BrokenProcessPool:
        raise DataError("A tokenizing process died, perhaps for lack of memory: give fewer --workers.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start(make: Callable[[], Callable[[Any], Any]]) -> None:
    global _work
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    _work = make()


def _run(task: object) -> Any:
    return _work(task)


def _end_with_parent() -> None:
    """After `kill -9` a worker would wait for its next task for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
