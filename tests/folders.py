"""Small tokenizers in each family's manner, saved as their publishers save them."""

import json
from functools import cache

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from tierserve.errors import ModelError
from tierserve.model.formats import hub

CORPUS = ["the café in 東京 serves the tea, and the user asks the assistant: what's 12 + 345?\n\nsystem  think"] * 2
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
REPLY = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
TOOLS = "{% if tools is not none %}Tools: {{ tools | tojson }} in <tool_call>\n{% endif %}"
CHATML = TOOLS + TURNS + REPLY
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def sentence_piece(specials=("<unk>", "<s>", "</s>"), *, leading=True):
    """As Llama 2 was published: the normalizer puts a word mark after every special token."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=90, show_progress=False))
    merges = [tuple(merge) for merge in json.loads(trained.to_str())["model"]["merges"]]
    entries = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), *sorted(trained.get_vocab())]
    ids = {entry: id for id, entry in enumerate(entries)}
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁")] * leading + [normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * leading)
    tokenizer.post_processor = processors.TemplateProcessing(f"{specials[1]} $A", special_tokens=[(specials[1], 1)])
    tokenizer.add_special_tokens(list(specials))
    return tokenizer


def byte_level():
    """As Qwen has it."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.decoder = normalizers.NFC(), decoders.ByteLevel()
    words = pre_tokenizers.Split(Regex(QWEN_WORDS), "isolated")
    letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, letters])
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=letters.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tags = ["<tool_call>", "</tool_call>", "<think>", "</think>", "<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"]
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in tags])
    return tokenizer


def write_json(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def save(folder, tokenizer, model_type, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    added = {id: token.__getstate__() for id, token in tokenizer.get_added_tokens_decoder().items()}
    write_json(folder, tokenizer_config={"added_tokens_decoder": added, **settings})
    if not (folder / "config.json").exists():
        write_json(folder, config={"model_type": model_type})
    return folder


def llama(folder, model_type="llama", **settings):
    template = "{% for m in messages %}{{ bos_token }}[INST] {{ m.content | trim }} [/INST]{{ eos_token }}{% endfor %}"
    usual = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    return save(folder, sentence_piece(), model_type, **usual | settings)


def phi(folder):
    """Its tokens take the white space after them, and its template puts their names together from pieces."""
    tokenizer = sentence_piece()
    names = ("user", "assistant", "system", "tool", "end")
    tokenizer.add_special_tokens([AddedToken(f"<|{name}|>", rstrip=True, normalized=False) for name in names])
    template = "{% for m in messages %}{{ '<|' + m.role + '|>\n' + m.content + '<|end|>\n' }}{% endfor %}"
    return save(folder, tokenizer, "phi3", tokenizer_class="LlamaTokenizer", legacy=False, chat_template=template)


def mistral(folder):
    tokenizer = sentence_piece(("<unk>", "<s>", "</s>", "[INST]", "[/INST]"))
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    template = "<s>{% for m in messages %}[INST] {{ m.content }}[/INST]{% endfor %}"
    return save(folder, tokenizer, "mistral", tokenizer_class="LlamaTokenizer", chat_template=template)


def gemma(folder):
    """Its last token is for images, and has no row in the text model's table."""
    tokenizer = sentence_piece(("<unk>", "<bos>", "<eos>", "<pad>", "<mask>", "<start_of_turn>"), leading=False)
    tokenizer.add_tokens([AddedToken(each, normalized=False) for each in ("<end_of_turn>", "<table>", "\n\n\n")])
    tokenizer.add_special_tokens(["<image_soft_token>"])
    turn = "<start_of_turn>{{ m.role }}\n{{ m.content | trim }}<end_of_turn>\n"
    template = "{{ bos_token }}{% for m in messages %}" + turn + "{% endfor %}"
    settings = {"extra_special_tokens": {"image_token": "<image_soft_token>"}, "chat_template": template}
    return save(folder, tokenizer, "gemma3_text", tokenizer_class="GemmaTokenizer", **settings)


def qwen(folder, **settings):
    usual = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|im_end|>", "chat_template": CHATML}
    return save(folder, byte_level(), "qwen2", **usual | settings)


def qwen_without_tokenizer_json(folder):
    Tokenizer.from_file(str(qwen(folder) / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    return folder


def with_older_files(folder):
    """Tokens that were added after tokenizer.json was written, as before `added_tokens_decoder`."""
    size = Tokenizer.from_file(str(llama(folder) / "tokenizer.json")).get_vocab_size()
    special = {"eos_token": {"content": "<|im_end|>", "normalized": False}}
    write_json(
        folder,
        tokenizer_config={"tokenizer_class": "LlamaTokenizerFast", "chat_template": CHATML},
        special_tokens_map=special | {"additional_special_tokens": ["<|im_start|>"]},
        added_tokens={"<|im_start|>": size + 1, "<|im_end|>": size},
    )
    return folder


@cache
def _download(repo):
    try:
        return hub.download_tokenizer(repo)
    except ModelError:
        return None


def published(repo):
    return _download(repo) or pytest.skip(f"{repo} cannot be downloaded")


FOLDERS = {
    "llama": llama,
    "llama, legacy": lambda folder: llama(folder, legacy=True),
    "llama, not legacy": lambda folder: llama(folder, legacy=False),
    "llama, no prefix space": lambda folder: llama(folder, add_prefix_space=False),
    "older files": with_older_files,
    "mistral": mistral,
    "phi": phi,
    "gemma": gemma,
    "qwen": qwen,
    "qwen, merges.txt": qwen_without_tokenizer_json,
    "SmolLM2": lambda folder: published("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "SmolLM3": lambda folder: published("HuggingFaceTB/SmolLM3-3B"),
}
