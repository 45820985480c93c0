"""The text that the tiers are scored on."""

import unicodedata
from pathlib import Path

from tierserve.errors import TierserveError
from tierserve.model.ladder import Ladder

SAMPLE = Path(__file__).with_name("sample.txt")
CHARACTERS_PER_TOKEN = 16  # several times the usual, so that enough is read of a file of any size


def read_text(path: Path, max_tokens: int) -> str:
    """The start of a UTF-8 file. Invisible differences, such as trailing spaces, are removed: they change the loss."""
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        raise TierserveError(f"{path} is JSON Lines, and --data takes plain text: write it out, as `jq -r .text` does.")
    not_text = f"{path} is not plain UTF-8 text: save it as UTF-8, with no compression or NUL characters."
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(max_tokens * CHARACTERS_PER_TOKEN)
    except OSError as error:
        raise TierserveError(f"Cannot read {path}: {error.strerror}. Give --data a text file.") from error
    except UnicodeDecodeError as error:
        raise TierserveError(not_text) from error
    if "\0" in text:
        raise TierserveError(not_text)
    lines = unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ").split("\n")
    if text := "\n".join(line.rstrip() for line in lines).strip("\n"):
        return text
    raise TierserveError(f"{path} holds no text: give --data a file with some, or leave it out for the bundled sample.")


def tokenize(ladder: Ladder, text: str, max_tokens: int) -> list[int]:
    vocabulary = ladder.top.vocabulary
    vocabulary.tokenizer.no_truncation()  # a tokenizer.json may ask for either
    vocabulary.tokenizer.no_padding()
    ids: list[int] = vocabulary.tokenizer.encode(text, add_special_tokens=False).ids[:max_tokens]
    if not ids:
        raise TierserveError(f"The tokenizer of {ladder.top.name} finds no token in the text: give other --data.")
    highest = max(vocabulary.start_id, *ids)
    for rung in ladder.rungs:
        if highest >= rung.model.spec.vocab_size:
            raise TierserveError(
                f"{rung.model.name} lacks the token {vocabulary.tokenizer.id_to_token(highest)!r}, which the text "
                "needs: give other --data, or leave that rung out."
            )
    return ids
