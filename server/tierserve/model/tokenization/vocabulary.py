"""A tokenizer with its special tokens, chat templates and defaults, in the files that Hugging Face models use."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from tierserve.errors import ModelError
from tierserve.model.formats.files import HUB_CONFIG_FILE, read_json
from tierserve.model.model import Vocabulary
from tierserve.model.tokenization.generation import (
    GENERATION_FILE,
    read_generation,
    sampling_defaults,
    unapplied_settings,
)
from tierserve.model.tokenization.tokenizer import TOKENIZER_FILE, copy_with_first_ids, read_tokenizer, tokenizer_file

SETTINGS_FILE = "tokenizer_config.json"
SPECIAL_TOKENS_FILE = "special_tokens_map.json"
ADDED_TOKENS_FILE = "added_tokens.json"
TEMPLATE_FILE = "chat_template.jinja"
TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
PROCESSOR_TEMPLATE_FILE = "chat_template.json"  # of a multimodal model
VOCABULARY_FILES = (
    *(TOKENIZER_FILE, SETTINGS_FILE, SPECIAL_TOKENS_FILE, ADDED_TOKENS_FILE, GENERATION_FILE),
    *(TEMPLATE_FILE, TOOL_TEMPLATE_FILE, PROCESSOR_TEMPLATE_FILE),
)
USUAL_EOS_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>")  # for a tokenizer.json that comes with no settings


def read_vocabulary(path: Path) -> Vocabulary:
    """`path` is a tokenizer's file or its folder. The settings are taken from beside it."""
    file = (tokenizer_file(path) or path / TOKENIZER_FILE) if path.is_dir() else path
    folder = file.parent
    settings, generation, config = _settings(folder), read_generation(folder), _json(folder / HUB_CONFIG_FILE)
    tokenizer, tokens = read_tokenizer(file, settings, config)
    templates = _templates(folder, settings)

    def stated(key: str) -> object:
        places = (generation, config, config.get("text_config"))
        return next((place[key] for place in places if isinstance(place, dict) and place.get(key) is not None), None)

    usual = (token for token in USUAL_EOS_TOKENS if tokenizer.token_to_id(token) is not None)
    bos_token, eos_token = tokens.pop("bos_token", None), tokens.pop("eos_token", None) or next(usual, None)
    eos_ids = _ids(tokenizer, stated("eos_token_id"), eos_token)
    return Vocabulary(
        tokenizer,
        eos_ids,
        start_id=(*_ids(tokenizer, stated("bos_token_id"), bos_token), *eos_ids, 0)[0],
        chat_template=templates.get("default"),
        bos_token=bos_token,
        eos_token=eos_token,
        tool_template=templates.get("tool_use"),
        other_tokens=tokens,
        sampling_defaults=sampling_defaults(generation),
        unapplied_settings=unapplied_settings(generation),
    )


def fit_to_table(vocabulary: Vocabulary, rows: int, model: str) -> Vocabulary:
    """Drops the added tokens that have no row in the model's table, as Gemma 3 1B's image token has none.

    Their spellings are then plain text, so that no prompt can have such an id.
    """
    if vocabulary.size <= rows:
        return vocabulary
    tokenizer, templates = vocabulary.tokenizer, f"{vocabulary.chat_template or ''} {vocabulary.tool_template or ''}"
    needed = [
        tokenizer.get_vocab_size(with_added_tokens=False) - 1,
        *(vocabulary.start_id, *vocabulary.eos_ids, *tokenizer.encode("").ids),
        *(id for id, token in tokenizer.get_added_tokens_decoder().items() if token.content in templates),
    ]
    if max(needed) >= rows:
        raise ModelError(
            f"The tokenizer has {vocabulary.size} ids and {model} only {rows}, so it lacks "
            f"{tokenizer.id_to_token(max(needed))!r}: give --tokenizer the one that the model was trained with."
        )
    return replace(vocabulary, tokenizer=copy_with_first_ids(tokenizer, rows))


def with_defaults_of(folder: Path | None, vocabulary: Vocabulary) -> Vocabulary:
    """Takes the sampling defaults from the model's folder, even if the tokenizer came from elsewhere."""
    generation = read_generation(folder) if folder else {}
    defaults, unapplied = sampling_defaults(generation), unapplied_settings(generation)
    if (defaults, unapplied) == (vocabulary.sampling_defaults, vocabulary.unapplied_settings):
        return vocabulary
    return replace(vocabulary, sampling_defaults=defaults, unapplied_settings=unapplied)


def vocabulary_files(vocabulary: Vocabulary) -> dict[str, str | dict[str, Any] | None]:
    """What `read_vocabulary` needs to give this vocabulary back: text, JSON, or None for no such file."""
    settings: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": vocabulary.bos_token,
        "eos_token": vocabulary.eos_token,
        **vocabulary.other_tokens,
    }
    generation: dict[str, Any] = {"bos_token_id": vocabulary.start_id, "eos_token_id": list(vocabulary.eos_ids)}
    if defaults := vocabulary.sampling_defaults:
        generation |= {"do_sample": defaults.get("temperature") != 0, **defaults}
    if vocabulary.tool_template:
        templates = {"default": vocabulary.chat_template, "tool_use": vocabulary.tool_template}
        settings["chat_template"] = [{"name": name, "template": text} for name, text in templates.items() if text]
    return dict.fromkeys(VOCABULARY_FILES) | {
        TOKENIZER_FILE: vocabulary.tokenizer.to_str(),
        SETTINGS_FILE: settings,
        GENERATION_FILE: generation,
        TEMPLATE_FILE: None if vocabulary.tool_template else vocabulary.chat_template,
    }


def _json(file: Path) -> dict[str, Any]:
    return read_json(file) if file.exists() else {}


def _settings(folder: Path) -> dict[str, Any]:
    """Reads tokenizer_config.json. Older models keep their added tokens in two other files, which are merged in."""
    settings = _json(folder / SETTINGS_FILE)
    if "added_tokens_decoder" in settings:
        return settings
    return settings | _json(folder / SPECIAL_TOKENS_FILE) | {"added_tokens": _json(folder / ADDED_TOKENS_FILE)}


def _ids(tokenizer: Tokenizer, stated: object, token: str | None) -> tuple[int, ...]:
    """The stated id or ids, then the token's. Some configurations write -1 for none."""
    ids = [*(stated if isinstance(stated, list) else [stated]), tokenizer.token_to_id(token) if token else None]
    valid = (id for id in ids if isinstance(id, int) and 0 <= id < 2**32 and tokenizer.id_to_token(id) is not None)
    return tuple(dict.fromkeys(valid))


def _templates(folder: Path, settings: Mapping[str, Any]) -> dict[str, str]:
    """By name. Files of their own take the place of all that the settings hold."""
    files = {"default": folder / TEMPLATE_FILE, "tool_use": folder / TOOL_TEMPLATE_FILE}
    if templates := {name: _text(file) for name, file in files.items() if file.exists()}:
        return templates
    stated = settings.get("chat_template") or _json(folder / PROCESSOR_TEMPLATE_FILE).get("chat_template")
    if isinstance(stated, list):
        stated = {str(each.get("name")): each.get("template") for each in stated if isinstance(each, dict)}
    named = stated if isinstance(stated, dict) else {"default": stated}
    return {name: template for name, template in named.items() if isinstance(template, str)}


def _text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot read {file} as UTF-8 text: {error}.") from error
