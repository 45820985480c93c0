"""The tasks of the paper, and a table of accuracies."""

from dataclasses import dataclass
from statistics import fmean

from tierserve_train.progress import table

PAPER_SHOTS = 5
PAPER_TASKS = (
    *("svamp", "mmlu", "arc_easy", "arc_challenge", "copa", "piqa", "hellaswag", "winogrande", "lambada_openai"),
    *("boolq", "agieval_lsat_rc", "agieval_lsat_lr", "agieval_sat_en"),
)


@dataclass(frozen=True)
class TaskResult:
    metric: str
    items: int
    cut: float  # the share of prompts that were longer than the model's context
    accuracies: dict[str, float]  # by tier


@dataclass(frozen=True)
class Results:
    harness: str  # its version
    shots: int
    tasks: dict[str, TaskResult]

    @property
    def means(self) -> dict[str, float]:
        """Each task counts alike, as in the paper."""
        accuracies = [task.accuracies for task in self.tasks.values()]
        return {tier: fmean(each[tier] for each in accuracies) for tier in accuracies[0]}

    def __str__(self) -> str:
        rows = [
            (name, task.metric, task.items, f"{task.cut:.0%}", *(f"{each:.1%}" for each in task.accuracies.values()))
            for name, task in self.tasks.items()
        ]
        rows.append((f"mean of {len(rows)}", "", "", "", *(f"{each:.1%}" for each in self.means.values())))
        return table((f"task, {self.shots}-shot", "metric", "items", "prompts cut", *self.means), rows)
