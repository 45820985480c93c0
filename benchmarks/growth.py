"""A new tier that starts as the tier below it, against one that starts at random: its validation loss as it trains.

python -m benchmarks.growth --data TRAIN [--valid VALID --model shell-demo --steps 100]
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from tierserve_train import growth
from tierserve_train.config import Data
from tierserve_train.data.batches import Batches
from tierserve_train.data.inputs import Inputs
from tierserve_train.learning.learner import Learner
from tierserve_train.learning.world import World
from tierserve_train.presets import GROW
from tierserve_train.progress import table
from tierserve_train.recipes import build_config, merge, read_setting
from tierserve_train.runs.model_loader import open_trained

SEQ_LEN, BATCH_SIZE, VALID_TOKENS = 128, 8, 2**13


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--valid", type=Path, help="default: the data's end")
    parser.add_argument("--model", default="shell-demo")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="changes grow's recipe")
    args = parser.parse_args()

    model, _ = open_trained(args.model)
    spec, config = growth.grown_spec(model.spec), build_config(GROW, merge(*map(read_setting, args.set)), args.steps)
    start, (below, top) = growth.start_as_tier_below(model, spec), spec.tiers[-2:]
    marks = sorted({0, *(args.steps * tenths // 10 for tenths in (1, 5, 10))})
    rows = []
    with TemporaryDirectory() as scratch:
        inputs = Inputs([args.data], [args.valid] if args.valid else [])
        corpora = inputs.corpora(Path(scratch), model.vocabulary, spec, Data(valid_tokens=VALID_TOKENS))
        train, valid = (Batches(corpus, SEQ_LEN, BATCH_SIZE) for corpus in corpora)
        for name, begin in (("the tier below", start), ("random", growth.random_start(model, spec))):
            learner, losses = Learner(spec, config, World.alone(config.system), begin), []
            learner.initialise()
            for step in range(args.steps + 1):
                if step:
                    learner.step(step, train.for_step(step), [top.size])
                if step in marks:
                    losses.append(learner.validate(valid.in_order(VALID_TOKENS)))
            rows.append((name, *(each[top.name] for each in losses), losses[-1][below.name]))
    print(table((f"{top.name} starts as", *(f"step {mark}" for mark in marks), below.name), rows))


if __name__ == "__main__":
    main()
