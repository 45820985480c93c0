"""The model card."""

from tierserve.model.layout import tier_parameters
from tierserve.model.model import Model
from tierserve.model.spec import Family
from tierserve_train.progress import table
from tierserve_train.runs.checkpoints import Checkpoint
from tierserve_train.scoring import Scores

FAMILY_NAMES = {
    Family.SHELL: "ShellElastic",
    Family.STAIRFORMER: "StairFormer",
    Family.STANDALONE: "Standalone",
    Family.MATFORMER: "MatFormer",
    Family.FULLY_ELASTIC: "fully elastic",
    Family.LLAMA: "Llama",
}
PAPER = (
    "Jin et al., *ShellElastic: Scalable Elastic Pretraining with Simultaneous Maximal Updates and Hyperparameter "
    "Transfer*, arXiv:2610.15124"
)


def model_card(model: Model, checkpoint: Checkpoint | None, scores: Scores | None, licence: str | None) -> str:
    spec = model.spec
    header = ["Tier", "Width", "FFN width", "Parameters", "Validation loss"]
    rows: list[list[object]] = [
        [tier.name, tier.width, tier.ffn_width, f"{tier_parameters(spec, tier):,}", tier.loss or "not measured"]
        for tier in spec.tiers
    ]
    if scores:
        header.append("Bits per byte")
        rows = [[*row, score.bits_per_byte] for row, score in zip(rows, scores.tiers.values(), strict=True)]
    metadata = [f"license: {licence}"] * bool(licence) + ["library_name: tierserve", "pipeline_tag: text-generation"]
    sections = [
        "\n".join(["---", *metadata, "---"]),
        f"# {model.name}",
        f"A {FAMILY_NAMES[spec.family]} language model with {spec.n_layers} layers, a context of {spec.seq_len:,} "
        f"tokens and a vocabulary of {spec.vocab_size:,}.",
        table(header, rows),
        f"## Use\n\n```sh\ntierserve serve {model.name}\n```",
        *([f"## Training\n\n{_training(checkpoint)}"] if checkpoint else []),
        f"## Credit\n\nThe method is from {PAPER}.",
    ]
    return "\n\n".join(sections) + "\n"


def _training(checkpoint: Checkpoint) -> str:
    config = checkpoint.config
    seq_len = config.data.seq_len or checkpoint.spec.seq_len
    return (
        f"Trained with `tierserve-train` for {checkpoint.step:,} of {config.schedule.steps:,} steps, each of "
        f"{config.data.batch_size} sequences of {seq_len:,} tokens, with seed {config.seed}. AdamW had a base learning "
        f"rate of {config.optim.lr:g} and a weight decay of {config.optim.weight_decay:g}."
    )
