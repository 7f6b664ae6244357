"""Real chat templates, on a real byte-level tokenizer and on small SentencePiece ones."""

import importlib.util
import string
from functools import cache
from pathlib import Path

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from longstride.hub import locate
from longstride.router.formats.registry import all_markers
from longstride.router.text.chat import ChatTemplate
from longstride.router.text.vocabulary import Vocabulary
from longstride.rpc.messages import build_request

MAX_MODEL_LEN = 40_960
TOO_LONG = f"This model's maximum context length is {MAX_MODEL_LEN} tokens"
SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|user|>", "<|assistant|>", "<|end|>"]
SPECIAL += ["[INST]", "[/INST]", *all_markers()]


@cache
def _backend(kind):
    if kind == "smollm3":
        return Tokenizer.from_file(str(locate("HuggingFaceTB/SmolLM3-3B", None) / "tokenizer.json"))
    # As in converted SentencePiece models, merges can reach a special token: here, </s>.
    merges = [("▁", "H"), ("▁H", "i"), ("<", "/"), ("s", ">"), ("</", "s>"), ("▁", "▁")]
    pieces = [f"<0x{byte:02X}>" for byte in range(256)]
    pieces += ["▁", *string.ascii_letters, *string.punctuation, *map("".join, merges)]
    vocab = {piece: id for id, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    spaces = decoders.Replace("▁", " ")
    steps = [spaces, decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    if normalized := kind == "normalizing":
        backend.normalizer = normalizers.NFKC()
    backend.add_special_tokens(
        [AddedToken(token, normalized=normalized, rstrip=token == "<|end|>") for token in SPECIAL]
    )
    return backend


@cache
def vocabulary(kind):
    return Vocabulary(_backend(kind))


@cache
def _tokenizer(kind):
    bos, eos = ("<|begin_of_text|>", "<|im_end|>") if kind == "smollm3" else ("<s>", "</s>")
    return PreTrainedTokenizerFast(tokenizer_object=_backend(kind), bos_token=bos, eos_token=eos)


def template_folder():
    """Return the folder of the real templates that trl ships."""
    trl = importlib.util.find_spec("trl") or pytest.skip("needs tests/oracles.txt")
    return Path(trl.origin).parent / "chat_templates"


class Chat:
    """A chat template on a tokenizer. `template` is Jinja, or the name of one that trl ships."""

    def __init__(self, template, kind="metaspace"):
        if "{" not in template:
            template = (template_folder() / f"{template}.jinja").read_text()
        self.source, self.tokenizer, self.vocabulary = template, _tokenizer(kind), vocabulary(kind)
        self.tokenizer.chat_template = template
        self.template = ChatTemplate(self.tokenizer, {})

    def encode(self, messages, **options):
        return self.template.encode(
            build_request(messages, options), self.vocabulary, MAX_MODEL_LEN
        )

    def ids(self, messages, **options):
        return self.encode(messages, **options)[0]

    def text(self, messages, **options):
        return self.tokenizer.decode(self.ids(messages, **options))

    def special_tokens(self, messages, **options):
        ids = self.ids(messages, **options)
        return [self.tokenizer.decode([id]) for id in ids if id in self.vocabulary.special_ids]

    def reference_ids(self, messages, tools=None):
        """Return the ids that transformers gives."""
        text = self.tokenizer.apply_chat_template(
            messages, tools, chat_template=self.source, add_generation_prompt=True, tokenize=False
        )
        return self.tokenizer.encode(text, add_special_tokens=False)


chat = cache(Chat)


def turn(role, content="", **fields):
    return {"role": role, "content": content, **fields}


def call(id="abcdefgh1", name="f", arguments=None):
    function = {"name": name, "arguments": arguments or {"city": "Oslo"}}
    return {"id": id, "type": "function", "function": function}


def tool(**fields):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    return {"type": "function", "function": {"name": "f", "parameters": schema} | fields}
