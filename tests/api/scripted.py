"""An engine that repeats the prompt, so that a test chooses the output. A request's `cache_salt` can name a mishap."""

import os
import time

from benchmarks.stand_in import StandIn, main
from tierserve.scheduling.messages import Ending, Refusal

NOISE = (b"~" * 999 + b"\n") * 20_000


class Scripted(StandIn):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        time.sleep(float(os.environ.get("SCRIPTED_LOAD_SECONDS", 0)))

    def submit(self, requests):
        match requests[0].cache_salt:
            case "busy":
                return Refusal("budget", 0, 0.25, 1.5)
            case "noisy":
                for descriptor in (1, 2):
                    with open(descriptor, "wb", closefd=False) as output:
                        output.write(NOISE)
            case "unadmittable":
                raise KeyError("a fault in admission")
        return super().submit(requests)

    def advance(self, state):
        request = state.request
        match request.cache_salt if state.written == 2 else None:
            case "crash":
                raise RuntimeError("a fault in a step")
            case "hang":
                time.sleep(3600)
            case "error" | "shed" as reason:
                del self.running[request.id]
                self.report.endings.append(Ending(request.id, reason, state.tier, "as scripted"))
                return
            case "move":
                self.report.moves.append((state.tier, 1))
                self.report.drafts.append((state.tier, 3, 2))
                self.report.divergences.append((state.tier, 1, 0.25))
                state.tier = 1
        super().advance(state)


if __name__ == "__main__":
    from tests.api import scripted

    main(scripted.Scripted)
