"""What a teacher gains over plain training, at equal steps on the same batches.

python -m benchmarks.distillation --data TRAIN --valid VALID --out FOLDER [--steps 220 --seeds 2]

The student is as small as two cores need it to be, as the teacher's vocabulary of 49,152 ids makes most of its cost.
Each run is an ordinary one in FOLDER, so the comparison resumes.
"""

import argparse
from pathlib import Path
from statistics import fmean, median

from tierserve.model.source import open_model
from tierserve_train import cli
from tierserve_train.progress import table
from tierserve_train.runs.monitor import read_metrics

STUDENT = (
    "model.n_layers=2",
    "model.seq_len=64",
    "model.base_width=16",
    "model.head_dim=16",
    "model.ffn_hidden=48",
    "model.supported=[2,3,4]",
    "data.batch_size=4",
    "data.early_seq_len=64",
    "data.valid_tokens=16384",
    "system.valid_every=1000000",
    "system.tensorboard=false",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--valid", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=220)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="changes both recipes")
    args = parser.parse_args()

    common = ["run", "--data", args.data, "--valid", args.valid, "--steps", str(args.steps)]
    common += [f"--set={setting}" for setting in (*STUDENT, *args.set)]
    rows = []
    for seed in range(args.seeds):
        losses = {}
        for name, flag in (("plain", "--tokenizer"), ("taught", "--teacher")):
            out = args.out / f"{name}-{seed}"
            cli.main([*common, flag, args.teacher, "--seed", str(seed), "--out", str(out)])
            tiers = open_model(str(out)).spec.tiers
            losses[name] = [tier.loss or 0.0 for tier in tiers]
            speed = median(record["tokens_per_second"] for record in read_metrics(out) if "loss" in record)
            rows.append((seed, name, *losses[name], fmean(losses[name]), f"{speed:,.0f}"))
        gains = [plain - taught for plain, taught in zip(*losses.values(), strict=True)]
        rows.append((seed, "gain", *gains, fmean(gains), ""))
    print(table(("seed", "", *(tier.name for tier in tiers), "mean", "tokens/s"), rows))


if __name__ == "__main__":
    main()
