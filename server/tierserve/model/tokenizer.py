"""Reads tokenizer.json, and amends it from the files beside it as transformers does."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, pre_tokenizers

from tierserve.errors import ModelError

WORD_MARK = "▁"
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# What a class of transformers assumes for a token that the settings do not mention.
_CLASS_TOKENS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GemmaTokenizer": {name + "_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")},
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
}
# For these types of model transformers takes tokenizer.json as it is, whatever class the settings name.
_CLASSLESS_MODELS = ("mistral", "mistral3", "ministral", "phi3")


def read_tokenizer(file: Path, settings: Mapping[str, Any], model_type: object) -> tuple[Tokenizer, dict[str, str]]:
    """Also gives the tokens that have names, such as `pad_token`.

    `settings` are those of tokenizer_config.json, with any added_tokens.json under the key `added_tokens`.
    """
    try:
        tokenizer = Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
    except Exception as error:  # the library raises no narrower class
        raise ModelError(f"Cannot read a tokenizer from {file} ({error}): give --tokenizer a sound one.") from error
    tokenizer.no_truncation()  # a saved tokenizer may carry these, and they would change prompts in silence
    tokenizer.no_padding()

    kind = "" if model_type in _CLASSLESS_MODELS else str(settings.get("tokenizer_class")).removesuffix("Fast")
    if kind == "LlamaTokenizer" and tokenizer.token_to_id(WORD_MARK) is not None:  # some byte-level ones claim it too
        _place_word_marks(tokenizer, settings)
    assumed = {name: token for name, token in _CLASS_TOKENS.get(kind, {}).items() if _has(tokenizer, token)}
    settings = {**assumed, **settings}
    try:
        _add_tokens(tokenizer, settings)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelError(f"The added tokens in the settings beside {file} are malformed ({error!r}).") from error
    return tokenizer, {name: _content(token) for name, token in _named(settings).items()}


def _place_word_marks(tokenizer: Tokenizer, settings: Mapping[str, Any]) -> None:
    """Older files put a word mark after every special token, which is right only if the settings say `legacy`."""
    leading = settings.get("add_prefix_space") is not False
    scheme = ("always" if settings.get("legacy") else "first") if leading else "never"
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(WORD_MARK, prepend_scheme=scheme, split=False)
    steps = [decoders.Replace(WORD_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if leading else steps)


def _add_tokens(tokenizer: Tokenizer, settings: Mapping[str, Any]) -> None:
    """The settings may declare tokens that tokenizer.json lacks, and their flags win over its own."""
    known = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    declared = sorted((settings.get("added_tokens_decoder") or {}).items(), key=lambda item: int(item[0]))
    wanted = known | {_content(token): _added(token) for _, token in declared}
    named = list(_named(settings).values())
    listed = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    special = [*named, *(listed if isinstance(listed, list) else ())]
    older_ids = settings.get("added_tokens", {})
    for content in sorted(older_ids, key=older_ids.get):
        wanted.setdefault(content, AddedToken(content, special=content in map(_content, special)))
    for token in special:
        # transformers would give an unknown one a new id, which the model has never seen.
        if _content(token) not in wanted and _has(tokenizer, _content(token)):
            wanted[_content(token)] = _added(token, special=True)
    for content in wanted.keys() & map(_content, named):
        wanted[content] = _added(wanted[content].__getstate__(), special=True)
    if changed := [token for name, token in wanted.items() if name not in known or repr(token) != repr(known[name])]:
        tokenizer.add_tokens(changed)


def _named(settings: Mapping[str, Any]) -> dict[str, Any]:
    extra = settings.get("extra_special_tokens")
    named = {name: token for name, token in settings.items() if name.endswith("_token")}
    named |= extra if isinstance(extra, dict) else {}
    return {name: token for name, token in named.items() if _content(token)}


def _added(token: str | Mapping[str, Any], **overrides: bool) -> AddedToken:
    flags = {} if isinstance(token, str) else {flag: token[flag] for flag in _FLAGS if flag in token}
    return AddedToken(_content(token), **flags | overrides)


def _content(token: object) -> str:
    """A token is described by its text or by an object. Anything else gives an empty string."""
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else ""


def _has(tokenizer: Tokenizer, token: str) -> bool:
    return tokenizer.token_to_id(token) is not None
