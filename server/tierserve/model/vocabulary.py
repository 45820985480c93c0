"""A tokenizer with its special tokens and chat template, in the files that Hugging Face models use."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from tierserve.errors import ModelError
from tierserve.model.files import HUB_CONFIG_FILE, read_json
from tierserve.model.generation import sampling_defaults, unapplied_settings
from tierserve.model.model import Vocabulary

TOKENIZER_FILE = "tokenizer.json"
SETTINGS_FILE = "tokenizer_config.json"
GENERATION_FILE = "generation_config.json"
TEMPLATE_FILE = "chat_template.jinja"
VOCABULARY_FILES = (TOKENIZER_FILE, SETTINGS_FILE, GENERATION_FILE, TEMPLATE_FILE)
USUAL_EOS_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>")  # for a tokenizer.json that comes with no settings


def read_vocabulary(path: Path) -> Vocabulary:
    """`path` is a tokenizer's file or its folder. The settings are taken from beside it."""
    file = path / TOKENIZER_FILE if path.is_dir() else path
    folder = file.parent
    try:
        tokenizer = Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
    except Exception as error:  # the library raises no narrower class
        raise ModelError(f"Cannot read a tokenizer from {file} ({error}): give --tokenizer a sound one.") from error
    tokenizer.no_truncation()  # a saved tokenizer may carry these, and they would change prompts in silence
    tokenizer.no_padding()

    settings, generation, config = (
        read_json(folder / name) if (folder / name).exists() else {}
        for name in (SETTINGS_FILE, GENERATION_FILE, HUB_CONFIG_FILE)
    )
    defaults, unapplied = sampling_defaults(generation), unapplied_settings(generation)
    generation = config | generation
    bos_token = _token(settings.get("bos_token"))
    usual = (token for token in USUAL_EOS_TOKENS if tokenizer.token_to_id(token) is not None)
    eos_token = _token(settings.get("eos_token")) or next(usual, None)
    eos_ids = _ids(tokenizer, generation.get("eos_token_id"), eos_token)
    start_id = (*_ids(tokenizer, generation.get("bos_token_id"), bos_token), *eos_ids, 0)[0]
    return Vocabulary(
        tokenizer,
        eos_ids,
        start_id,
        _template(folder, settings),
        bos_token,
        eos_token,
        sampling_defaults=defaults,
        unapplied_settings=unapplied,
    )


def vocabulary_files(vocabulary: Vocabulary) -> dict[str, str | dict[str, Any] | None]:
    """What `read_vocabulary` needs to give this vocabulary back: text, JSON, or None for no such file."""
    return {
        TOKENIZER_FILE: vocabulary.tokenizer.to_str(),
        SETTINGS_FILE: {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": vocabulary.bos_token,
            "eos_token": vocabulary.eos_token,
        },
        GENERATION_FILE: {"bos_token_id": vocabulary.start_id, "eos_token_id": list(vocabulary.eos_ids)},
        TEMPLATE_FILE: vocabulary.chat_template,
    }


def _token(setting: object) -> str | None:
    """Older files describe a special token with an object."""
    token = setting.get("content") if isinstance(setting, dict) else setting
    return token if isinstance(token, str) else None


def _ids(tokenizer: Tokenizer, stated: object, token: str | None) -> tuple[int, ...]:
    """The stated id or ids, then the token's. Some configurations write -1 for none."""
    ids = [*(stated if isinstance(stated, list) else [stated]), tokenizer.token_to_id(token) if token else None]
    return tuple(dict.fromkeys(id_ for id_ in ids if isinstance(id_, int) and 0 <= id_ < tokenizer.get_vocab_size()))


def _template(folder: Path, settings: Mapping[str, Any]) -> str | None:
    if (file := folder / TEMPLATE_FILE).exists():
        try:
            return file.read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise ModelError(f"Cannot read {file} as UTF-8 text: {error}.") from error
    template = settings.get("chat_template")
    if isinstance(template, list):  # several, each under a name
        named = (each for each in template if isinstance(each, dict))
        template = next((each.get("template") for each in named if each.get("name") == "default"), None)
    return template if isinstance(template, str) else None
