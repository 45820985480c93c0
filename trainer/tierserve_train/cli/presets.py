"""List the named recipes."""

from argparse import ArgumentParser, Namespace


def add_arguments(command: ArgumentParser) -> None:
    """It takes none."""


def run(args: Namespace) -> None:
    from tierserve.model.config import parse_spec
    from tierserve.model.tensor_shapes import tier_parameters
    from tierserve_train.presets import PRESETS
    from tierserve_train.progress import table
    from tierserve_train.recipes import build_config

    rows = []
    for name, recipe in PRESETS.items():
        config = build_config(recipe, {})
        spec = parse_spec(config.model)
        sizes = " ".join(f"{tier_parameters(spec, tier) / 1e6:.4g}" for tier in spec.tiers)
        rows.append((name, sizes, f"{config.schedule.steps * config.data.batch_size * spec.seq_len:,}"))
    print(table(("preset", "million parameters in each tier", "tokens"), rows))
