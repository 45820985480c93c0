"""The acceptance rate and the speed-up of drafting with the lowest tier, for one stream at the top one."""

import argparse
import json
import time
from itertools import count

from tierserve.engine.config import EngineConfig, Speculate
from tierserve.engine.engine import Engine
from tierserve.model.source import open_model
from tierserve.scheduling.messages import Request, Sampling

OPENINGS = ["Once upon a time", "One day, a little dog", "Lily and Tom went to the", "The old king was sad because"]
MODES: tuple[Speculate, ...] = ("off", "on", "auto")
TOKENS, ROUNDS = 192, 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="by default, the bundled supernet")
    model, ids = open_model(parser.parse_args().model), count()
    top = len(model.spec.tiers) - 1
    for temperature in (0.0, 1.0):
        engines = {mode: Engine(model, EngineConfig(speculate=mode, prefix_cache=False)) for mode in MODES}
        seconds, texts = dict.fromkeys(MODES, 0.0), {mode: list[int]() for mode in MODES}
        drafts = {mode: list[tuple[int, int, int]]() for mode in MODES}
        for seed, opening in enumerate(OPENINGS * ROUNDS):
            prompt, sampling = model.vocabulary.tokenizer.encode(opening).ids, Sampling(temperature, seed=seed)
            for mode, engine in engines.items():
                began = time.monotonic()
                engine.submit(
                    [
                        Request(
                            id=next(ids),
                            prompt=prompt,
                            max_tokens=TOKENS,
                            min_tier=top,
                            max_tier=top,
                            arrival=began,
                            sampling=sampling,
                        )
                    ]
                )
                while engine.busy:
                    report = engine.step()
                    texts[mode] += [token.id for token in report.tokens]
                    drafts[mode] += report.drafts
                seconds[mode] += time.monotonic() - began
        for mode in MODES:
            drafted, accepted = (sum(draft[column] for draft in drafts[mode]) for column in (1, 2))
            figures = {
                "temperature": temperature,
                "speculate": mode,
                "tokens_per_second": round(len(texts[mode]) / seconds[mode]),
                "speed_up": round(seconds["off"] / seconds[mode], 2),
                "drafted": drafted,
                "acceptance": round(accepted / drafted, 3) if drafted else None,
                "same_text": texts[mode] == texts["off"],
            }
            print(json.dumps(figures))


if __name__ == "__main__":
    main()
