"""The model card."""

import json
import re
import shlex

from tierserve.model.model import Model
from tierserve.model.spec import Family
from tierserve.model.tensor_shapes import tier_parameters
from tierserve_train.data.tokenizer import role_template
from tierserve_train.progress import table
from tierserve_train.publishing.ordinary import ordinary_config
from tierserve_train.runs.checkpoints import Checkpoint
from tierserve_train.runs.lineage import Lineage, Stage, lineage_of
from tierserve_train.scoring import Scores

FAMILY_NAMES = {
    Family.SHELL: "ShellElastic",
    Family.STAIRFORMER: "StairFormer",
    Family.STANDALONE: "Standalone",
    Family.MATFORMER: "MatFormer",
    Family.FULLY_ELASTIC: "fully elastic",
}
STAGE_PHRASES = {
    "pretrained": "Trained from scratch",
    "fine-tuned": "Fine-tuned from {source}",
    "grown": "Grown from {source} by a new top tier, which alone was trained",
    "branched": "Branched from step {step:,} of {source}, and trained",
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
        f"A {FAMILY_NAMES.get(spec.family) or _code(spec.architecture)} language model with {spec.n_layers} "
        f"layer{'s' * (spec.n_layers > 1)}, a context of {spec.seq_len:,} tokens "
        f"and a vocabulary of {spec.vocab_size:,}.",
        table(header, rows) + _about_losses(model, scores),
        f"## Use\n\n```sh\ntierserve serve {shlex.quote(model.name)}\n```",
    ]
    if spec.type != "llama" or ordinary_config(spec):
        sections.append(_in_transformers(model))
    if spec.type != "llama":  # an ordinary model was not trained by us, nor by the paper's method
        sections.append(f"## Training\n\n{_training(lineage_of(model), checkpoint)}")
        sections.append(f"## Credit\n\nThe method is from {PAPER}.")
    return "\n\n".join(sections) + "\n"


def _about_losses(model: Model, scores: Scores | None) -> str:
    if scores:
        origin = f"were measured on these weights, over {scores.tokens:,} tokens"
    elif model.spec.tier_losses:
        origin = "were recorded before this export, which may have rounded the weights"
    else:
        return ""
    chat = " In a conversation only the assistant's tokens count." * bool(role_template(model.vocabulary))
    return f"\n\nThe losses are in nats a token, and {origin}.{chat}"


def _in_transformers(model: Model) -> str:
    inputs = 'inputs = tokenizer("Once upon a time", return_tensors="pt")\n'
    if role_template(model.vocabulary):
        inputs = (
            'chat = [{"role": "user", "content": "Tell me a story."}]\n'
            "inputs = tokenizer.apply_chat_template("
            'chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")\n'
        )
    source, tier = json.dumps(model.name, ensure_ascii=False), ""
    if model.spec.type != "llama":
        source, tier = f"{source}, trust_remote_code=True", f', tier="{model.spec.tiers[0].name}"'
    return (
        f"Or in transformers{', at any tier' * bool(tier)}:\n\n"
        "```python\n"
        "from transformers import AutoModelForCausalLM, AutoTokenizer\n\n"
        f"tokenizer = AutoTokenizer.from_pretrained({source})\n"
        f"model = AutoModelForCausalLM.from_pretrained({source}{tier})\n"
        f"{inputs}"
        "print(tokenizer.decode(model.generate(**inputs, max_new_tokens=32)[0]))\n"
        "```\n\n"
        "From the hub, give the repository's id in place of the folder's name."
    )


def _training(lineage: Lineage, checkpoint: Checkpoint | None) -> str:
    """Only what was recorded. An old checkpoint knows its own steps, but not whether it started from scratch."""
    if not lineage:
        unknown = "Where these weights started, and on what data they were trained, was not recorded."
        if checkpoint is None:
            return unknown
        taken = f"{checkpoint.step:,} of {checkpoint.config.schedule.steps:,} steps"
        return f"Their last run of `tierserve-train` took {taken}. {unknown}"
    source = lineage[0].source
    steps = [f"Started as {_code(source)}, whose own training was not recorded."] if source else []
    steps += map(_stage, lineage)
    return "Its history, as `tierserve-train` recorded it:\n\n" + "\n".join(
        f"{n}. {step}" for n, step in enumerate(steps, 1)
    )


def _stage(stage: Stage) -> str:
    (_, lr), *changes = stage.lrs
    return (
        f"{STAGE_PHRASES[stage.kind].format(source=_code(stage.source or ''), step=stage.first_step - 1)} "
        f"on {', '.join(map(_code, stage.data))}"
        f"{f', with {_code(stage.teacher)} as its teacher' if stage.teacher else ''}, "
        f"{'up to' if stage.first_step > 1 else 'for'} {stage.step:,} of {stage.steps:,} steps, "
        f"each of {stage.batch_size} sequences of {stage.seq_len:,} tokens, with seed {stage.seed}. "
        f"AdamW had a base learning rate of {lr:g}"
        f"{''.join(f' ({new:g} from step {step:,})' for step, new in changes)} "
        f"and a weight decay of {stage.weight_decay:g}."
    )


def _code(name: str) -> str:
    """A user's name for something, as text that Markdown leaves alone."""
    name = " ".join(name.split())
    fence = "`" * (1 + max(map(len, re.findall("`+", name)), default=0))
    return f"{fence} {name} {fence}" if "`" in name else f"`{name}`"
