"""Writes `c414a4f.tar.xz`: half-done runs of that release, and the weights that it ends each of them with.

git archive c414a4f server trainer | tar -x -C OLD
PYTHONPATH=OLD/server:OLD/trainer OMP_NUM_THREADS=1 python -m tests.train.release.write
"""

import shutil
import signal
import tarfile
from contextlib import chdir, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from tests.train.training import RECIPE, command, stories, write_jsonl
from tierserve_train.learning.learner import Learner

ARCHIVE = Path(__file__).with_name("c414a4f.tar.xz")
TINY = "--config recipe.toml --set model.base_width=4 --set model.head_dim=4 --set model.supported=[1,2]"
STAIRS = "--set model.trunk_norm=cumulative --set model.readout=shared --set model.separate_terminal_norms=false"
LATER = "--steps 8 --device cpu --set data.batch_size=2 --set system.tensorboard=false --data stories.jsonl"
RUNS = {
    "shell": f"run {TINY} --data tokens --set objective.distill=max --set model.supported=[1,2,3]",
    "stairs": f"run {TINY} {STAIRS} --data stories.jsonl",
    "tuned": f"run --init-from ends/stairs {LATER}",
    "grown-shell": f"grow ends/shell {LATER}",
    "grown-stairs": f"grow ends/stairs {LATER}",
}


def main():
    update = Learner.update

    def signalled(self, step, factor):
        if step == 3:
            signal.raise_signal(signal.SIGTERM)
        return update(self, step, factor)

    with TemporaryDirectory() as scratch, chdir(scratch):
        write_jsonl(Path("stories.jsonl"), stories(30))
        Path("recipe.toml").write_text(RECIPE)
        command("prepare", "--data", "stories.jsonl", "--vocab-size", 300, "--out", "tokens")
        for name, arguments in RUNS.items():
            with patch.object(Learner, "update", signalled), suppress(SystemExit):
                command(*arguments.split(), "--out", name)
            end = shutil.copytree(name, Path("ends", name))
            command(*arguments.split(), "--out", end)
            for folder in ("checkpoints", "data"):
                shutil.rmtree(end / folder, ignore_errors=True)
            (end / "curves.png").unlink()
        with tarfile.open(ARCHIVE, "w:xz") as archive:
            archive.add(".", filter=lambda entry: entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False))


if __name__ == "__main__":
    main()
