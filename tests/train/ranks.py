"""Trains as four ranks on two nodes: python -m tests.train.ranks STORE ARGUMENTS...

The ranks are forks of this process, as importing torch four times would take longer than all the rest.
"""

import multiprocessing
import os
import sys
import time
from datetime import timedelta
from functools import partial

import torch.distributed.fsdp
from torch import distributed
from torch.distributed.distributed_c10d import _set_pg_timeout

from tests.train.training import command, scoring_few
from tierserve_train.data.batches import Batches
from tierserve_train.learning.learner import Learner
from tierserve_train.learning.world import World, local
from tierserve_train.runs import train


def rank(number, store, arguments):
    os.environ.update(WORLD_SIZE="4", LOCAL_WORLD_SIZE="2", LOCAL_RANK=str(number % 2), GLOO_SOCKET_IFNAME="lo")
    join = partial(distributed.init_process_group, init_method=f"file://{store}", rank=number, world_size=4)
    distributed.init_process_group, train.plot_curves = join, lambda *_: None
    Batches.for_step = scoring_few(Batches.for_step)
    initialise, once = Learner.initialise, World.once

    def noted(self):
        initialise(self)
        print(f"holds {len(local(self.parameters['embed.weight']))} rows\n", end="", flush=True)

    def slow(self, action):
        """The first time, the first rank takes longer than a step may."""
        World.once = once
        _set_pg_timeout(timedelta(seconds=0.1))
        result = once(self, lambda: time.sleep(0.5) or action())
        _set_pg_timeout(timedelta(minutes=5))
        return result

    Learner.initialise, World.once = noted, slow
    command(*arguments)


if __name__ == "__main__":
    torch.optim.AdamW([torch.zeros(1)])  # which imports much more
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=rank, args=(n, sys.argv[1], sys.argv[2:]), daemon=True) for n in range(4)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
