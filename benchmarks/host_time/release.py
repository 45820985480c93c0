"""Times one case on the engine of release c414a4f, whose source must be first on the path."""

import gc
import json
import sys
from importlib import import_module

from benchmarks.host_time.loop import CONFIG, idle_backend, milliseconds


def main() -> None:
    streams, seconds, steps = json.loads(sys.argv[1])
    model, backend = idle_backend()
    # By name, since the type checker knows only today's modules.
    engine = import_module("tierserve.engine.engine").Engine(model, CONFIG, backend)
    request = import_module("tierserve.engine.messages").Request
    budget = seconds and import_module("tierserve.routing.budget").Budget(seconds)
    gc.freeze()
    print(milliseconds(engine, engine.step, request, budget, streams, steps))
    gc.unfreeze()  # or Triton reports leaks at exit


if __name__ == "__main__":
    main()
