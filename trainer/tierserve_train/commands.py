"""One function for each command, named after it."""

import json
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import torch

from tierserve.errors import TierserveError
from tierserve.model.config import parse_spec, spec_json
from tierserve.model.layout import tier_parameters
from tierserve.model.model import Model, Vocabulary
from tierserve.model.source import PAPER_VOCAB_SIZE, open_vocabulary
from tierserve_train import growth
from tierserve_train import sweep as sweeping
from tierserve_train.config import ConfigError, System
from tierserve_train.data import corpus
from tierserve_train.data.shards import is_shard_source
from tierserve_train.estimate import dry_run
from tierserve_train.learning.world import World, join_world
from tierserve_train.plots import plot_curves
from tierserve_train.presets import DEFAULT, FINE_TUNE, GROW, PRESETS, preset
from tierserve_train.progress import table
from tierserve_train.publish import open_trained, publish
from tierserve_train.recipes import Table, build_config, merge, nested, read_setting, read_toml
from tierserve_train.runs.folder import trained_model_keys
from tierserve_train.runs.job import Job, tokenized
from tierserve_train.runs.monitor import read_metrics
from tierserve_train.runs.train import train
from tierserve_train.scoring import Scores, score


def run(args: Namespace) -> None:
    name, changes = _changes(args, args.config)
    name = args.preset or name
    if not args.init_from:
        config = build_config(preset(name or DEFAULT), changes, args.steps)
        _train(Job(config, args.data, args.valid, _vocabulary(args)), args)
        return
    model, _ = open_trained(args.init_from, args.tokenizer)
    spec, begun = replace(model.spec, tier_losses={}), args.out and trained_model_keys(args.out)
    if begun and "rope_rounding" not in begun:  # it began before the released MatFormer's angles were rounded
        spec = replace(spec, rope_rounding="none")
    own = {"model": spec_json(spec)}
    config = build_config((preset(name) if name else FINE_TUNE) | own, changes, args.steps)
    start = growth.fine_tuning(model, parse_spec(config.model))
    _train(Job(config, args.data, args.valid, model.vocabulary, start), args)


def grow(args: Namespace) -> None:
    name, changes = _changes(args, args.config)
    if "model" in changes:
        raise ConfigError("`grow` takes its model from MODEL and --size: leave the recipe's [model] out.")
    model, _ = open_trained(args.model, args.tokenizer)
    spec = growth.grown_spec(model.spec, args.size)
    config = build_config(merge(preset(name) if name else {}, GROW) | {"model": spec_json(spec)}, changes, args.steps)
    if config.objective.selection != "max":
        raise ConfigError("`grow` trains the new tier alone: leave objective.selection out.")
    _train(Job(config, args.data, args.valid, model.vocabulary, growth.growing(model, spec)), args)


def prepare(args: Namespace) -> None:
    usual = PAPER_VOCAB_SIZE if is_shard_source(args.data[0]) else PRESETS[DEFAULT]["model"]["vocab_size"]
    prepared = corpus.prepare(
        args.data,
        args.out,
        _vocabulary(args),
        vocab_size=args.vocab_size or usual,
        seq_len=args.seq_len,
        field=args.text_field or "text",
    )
    print(f"Wrote {len(prepared.ids):,} tokens to {args.out}, at {prepared.bytes_per_token:.2f} bytes of text each.")


def eval(args: Namespace) -> None:
    scores = _score(open_trained(args.model, args.tokenizer)[0], args.data, args)
    print(json.dumps(asdict(scores), indent=2) if args.json else f"{scores}\n\nOver {scores.tokens:,} tokens.")


def export(args: Namespace) -> None:
    model, checkpoint = open_trained(args.model, args.tokenizer)
    dtype = getattr(torch, args.dtype)
    scores = None
    if args.valid:
        rounded = {name: model.weights[name].to(dtype) for name in model.weights}
        scores = _score(replace(model, weights=rounded), args.valid, args)
    publish(model, args.out, dtype, checkpoint, scores, args.license)
    print(f"Wrote {args.out}. Add your data's origin and licence to its README.md before you publish it.")


def sweep(args: Namespace) -> None:
    _require_data_and_out(args)
    recipes = [(name, name, _changes(args, None)[1]) for name in args.preset or [DEFAULT] * (not args.config)]
    recipes += [(path.stem, *_changes(args, path)) for path in args.config]
    vocabulary, jobs = _vocabulary(args), []
    for label, name, changes in recipes:
        for settings, point in sweeping.grid(args.grid):
            config = build_config(preset(name or DEFAULT), merge(changes, point), args.steps)
            jobs.append((sweeping.Point(label, settings), Job(config, args.data, args.valid, vocabulary)))
    print(sweeping.summary(sweeping.sweep(jobs, args.out, args.jobs)))


def plot(args: Namespace) -> None:
    runs = {str(folder): read_metrics(folder) for folder in args.runs}
    for folder, records in runs.items():
        if not records:
            raise TierserveError(f"{folder} has no metrics.jsonl with a step in it: give the --out of a run.")
    plot_curves(runs, args.out)
    print(f"Wrote {args.out}.")


def presets(_: Namespace) -> None:
    rows = []
    for name, recipe in PRESETS.items():
        config = build_config(recipe, {})
        spec = parse_spec(config.model)
        sizes = " ".join(f"{tier_parameters(spec, tier) / 1e6:.4g}" for tier in spec.tiers)
        rows.append((name, sizes, f"{config.schedule.steps * config.data.batch_size * spec.seq_len:,}"))
    print(table(("preset", "million parameters in each tier", "tokens"), rows))


def _changes(args: Namespace, file: Path | None) -> tuple[str | None, Table]:
    """The preset that the TOML file names, and what the file and then the flags change in it."""
    recipe = read_toml(file) if file else {}
    flags = {"seed": args.seed, "system.device": args.device, "data.text_field": args.text_field}
    given = [nested(key, value) for key, value in flags.items() if value is not None]
    return recipe.pop("preset", None), merge(recipe, *map(read_setting, args.set), *given)


def _vocabulary(args: Namespace) -> Vocabulary | None:
    return open_vocabulary(args.tokenizer) if args.tokenizer else None


def _require_data_and_out(args: Namespace) -> None:
    if not (args.data and args.out):
        raise TierserveError("Give --data FILE... to train on, and --out DIR to train in.")


def _train(job: Job, args: Namespace) -> None:
    with join_world(job.config.system) as world:
        if args.dry_run:
            prepared = [corpus.open_corpus(path).vocabulary for path in args.data if corpus.is_corpus(path)]
            report = dry_run(job.spec(*prepared[:1]), job.config, world)
        else:
            _require_data_and_out(args)
            spec = train(job, args.out, world)
            rows = [(tier.name, f"{tier_parameters(spec, tier):,}", tier.loss) for tier in spec.tiers]
            report = f"{table(('tier', 'parameters', 'validation loss'), rows)}\n\nServe it: tierserve serve {args.out}"
        if world.rank == 0:
            print(report)


def _score(model: Model, paths: Sequence[Path], args: Namespace) -> Scores:
    world = World.alone(System(device=args.device, precision="float32"))
    with tempfile.TemporaryDirectory() as scratch:
        tokens = tokenized(paths, Path(scratch, "corpus"), model.vocabulary, model.spec, args.text_field or "text")
        return score(model, tokens, world, args.seq_len, args.max_tokens)
