"""Small tokenizers of each kind in use, made on the spot."""

import json

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers

from zeropoint.text.new_tokenizer import train_tokenizer
from zeropoint.text.tokenizer import Tokenizer

CORPUS = [
    "Answer: yes or no , said the cat !\n\nThe cat sat on the mat in 1234567 ways.",
    "user assistant system aaaaaaaa ======== Hi there,  what is 2 + 2? It is 4.",
] * 3
CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# It writes calls, whose arguments it needs as text, and drops the roles that it doesn't know.
NATIVE_TOOLS = (
    "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages if m.role in ('system', 'user', 'assistant', 'tool') %}"
    "<|start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls %}"
    "{{ ' call ' + c.function.name + '(' + c.function.arguments + ')' }}{% endfor %}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# After a system message, the user and the assistant must take turns.
STRICT = (
    "{{ bos_token }}{{ messages[0].content if messages[0].role == 'system' }}"
    "{% for m in messages if m.role != 'system' %}"
    "{{ raise_exception('Take turns') if m.role != loop.cycle('user', 'assistant') }}"
    "{{ loop.cycle('[Q] ' + m.content + ' [A]', ' ' + m.content + eos_token) }}{% endfor %}"
)
# It opens a block of reasoning for a new answer, and strips that of every finished one.
THINKING = CHATML.replace("m.content", "m.content.split('</think>')[-1]").replace(
    "assistant\n", "assistant\n<think>\n{{ '' }}"
)


def characters():
    return train_tokenizer(CORPUS, "char")


def byte_level():
    """Like GPT-2's."""
    return train_tokenizer(CORPUS, "bpe", 340)


def grouped_digits():
    """Like Llama 3's, where the tokens of a long number depend on where it began."""
    tokenizer = byte_level()
    tokenizer.backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(r"\d{1,3}| ?[^\s\d]+|\s+"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.backend.post_processor = processors.ByteLevel(trim_offsets=True)
    return tokenizer


def metaspace():
    """Like Llama 2's: BOS, a space before the text, and bytes for unseen characters."""
    trained = tokenizers.Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=370, special_tokens=reserved, show_progress=False)
    trained.train_from_iterator([text.replace("\n", " ") for text in CORPUS], trainer)
    model = json.loads(trained.to_str())["model"]
    merges = [tuple(pair) for pair in model["merges"]]
    backend = tokenizers.Tokenizer(models.BPE(model["vocab"], merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return Tokenizer(backend, {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"})


def word_piece():
    """Like BERT's, with a marker at each end."""
    backend = tokenizers.Tokenizer(models.WordPiece(unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    markers = ["[UNK]", "[CLS]", "[SEP]"]
    trainer = trainers.WordPieceTrainer(vocab_size=90, special_tokens=markers, show_progress=False)
    backend.train_from_iterator(CORPUS, trainer)
    backend.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    return Tokenizer(backend)


def chatty(make=byte_level, template=CHATML):
    plain = make()
    settings = {**plain.special_tokens, "extra_special_tokens": ["<|start|>", "<|end|>"]}
    return Tokenizer(plain.backend, settings, template)
