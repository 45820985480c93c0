"""Reads a tokenizer's tables, and amends them from the settings beside them as transformers does."""

from collections.abc import Iterable, Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tierserve.errors import ModelError
from tierserve.model.formats.files import read_json

TOKENIZER_FILE = "tokenizer.json"
VOCAB_FILE, MERGES_FILE = "vocab.json", "merges.txt"  # the older form of a byte-level tokenizer
TOKENIZER_FILES = (TOKENIZER_FILE, VOCAB_FILE)  # the first that a folder has is read
WORD_MARK = "▁"
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# What a class of transformers assumes for a token that the settings do not mention.
_CLASS_TOKENS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GemmaTokenizer": {name + "_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")},
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
}
# For these model types, transformers ignores the class that the settings name. "" means that the file is used as it is.
_MODEL_CLASSES = dict.fromkeys(("mistral", "mistral3", "ministral", "phi3"), "") | {"qwen2": "Qwen2Tokenizer"}
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_last_parsed: dict[bytes, Tokenizer] = {}  # by the file's hash


def tokenizer_file(folder: Path) -> Path | None:
    return next((folder / name for name in TOKENIZER_FILES if (folder / name).exists()), None)


def read_tokenizer(
    file: Path, settings: Mapping[str, Any], config: Mapping[str, Any]
) -> tuple[Tokenizer, dict[str, str]]:
    """Also gives the tokens that have names, such as `pad_token`.

    `settings` are those of tokenizer_config.json, with any added_tokens.json under the key `added_tokens`.
    """
    stated = str(settings.get("tokenizer_class") or config.get("tokenizer_class")).removesuffix("Fast")
    kind = _MODEL_CLASSES.get(str(config.get("model_type")), stated)
    older = file.name == VOCAB_FILE
    try:
        tokenizer = _from_merges(file, kind, settings) if older else _parse(file.read_bytes())
    except Exception as error:  # the library raises no narrower class
        raise ModelError(f"Cannot read a tokenizer from {file} ({error}): give --tokenizer a sound one.") from error
    if kind == "LlamaTokenizer" and "ByteLevel" not in repr(tokenizer.decoder) and _has(tokenizer, WORD_MARK):
        _place_word_marks(tokenizer, settings)
    assumed = _CLASS_TOKENS.get(kind, {})
    try:
        _add_tokens(tokenizer, {**assumed, **settings})
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelError(f"The added tokens in the settings beside {file} are malformed ({error!r}).") from error
    known = {name: token for name, token in assumed.items() if _has(tokenizer, token)}
    named = {name: _content(token) for name, token in _named({**known, **settings}).items()}
    if older and settings.get("add_bos_token") and _has(tokenizer, start := named.get("bos_token", "")):
        frame = {"id": "start", "ids": [tokenizer.token_to_id(start)], "tokens": [start]}
        tokenizer.post_processor = processors.TemplateProcessing(single="start $A", special_tokens=[frame])
    return tokenizer, named


def with_added_tokens(tokenizer: Tokenizer, tokens: Iterable[AddedToken]) -> Tokenizer:
    """A quick copy that shares the tables and has only these added tokens. Those not in the tables get the next ids.

    It neither truncates nor pads, which a saved tokenizer may ask for, and which would change prompts in silence.
    """
    copy = Tokenizer(tokenizer.model)
    for part in ("normalizer", "pre_tokenizer", "post_processor", "decoder"):
        if (step := getattr(tokenizer, part)) is not None:
            setattr(copy, part, step)
    copy.add_tokens(list(tokens))
    return copy


def copy_with_first_ids(tokenizer: Tokenizer, count: int | None = None) -> Tokenizer:
    """A copy without the added tokens from the id `count` on."""
    added = sorted(tokenizer.get_added_tokens_decoder().items())
    return with_added_tokens(tokenizer, (token for id, token in added if count is None or id < count))


def _parse(content: bytes) -> Tokenizer:
    """The rungs of a ladder mostly have the same file, and at 260,000 ids it takes over a second to parse."""
    digest = sha256(content).digest()
    if (parsed := _last_parsed.get(digest)) is None:
        _last_parsed.clear()
        parsed = _last_parsed[digest] = Tokenizer.from_str(content.decode("utf-8-sig"))
    return copy_with_first_ids(parsed)


def _from_merges(file: Path, kind: str, settings: Mapping[str, Any]) -> Tokenizer:
    """vocab.json and merges.txt do not say how a text is cut into words, so the tokenizer's class decides."""
    if kind not in ("GPT2Tokenizer", "Qwen2Tokenizer"):
        raise ValueError(f"without {TOKENIZER_FILE}, tokenizer_class must be GPT2Tokenizer or Qwen2Tokenizer")
    lines = file.with_name(MERGES_FILE).read_text(encoding="utf-8-sig").split("\n")
    pairs = [line.split() for line in lines if line.strip() and not line.startswith("#version")]
    if set(map(len, pairs)) != {2}:
        raise ValueError(f"{MERGES_FILE} needs lines of two tokens")
    tokenizer = Tokenizer(models.BPE(read_json(file), [(left, right) for left, right in pairs]))
    space, qwen = bool(settings.get("add_prefix_space")), kind == "Qwen2Tokenizer"
    steps: list[pre_tokenizers.PreTokenizer] = [pre_tokenizers.ByteLevel(add_prefix_space=space, use_regex=not qwen)]
    if qwen:
        tokenizer.normalizer = normalizers.NFC()
        steps.insert(0, pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    return tokenizer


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
