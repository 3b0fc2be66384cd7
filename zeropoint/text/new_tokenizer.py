"""Training a tokenizer on the user's own text, for a model that starts from scratch."""

from collections import Counter
from collections.abc import Iterable

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from zeropoint.base.errors import ZeroPointError
from zeropoint.base.notices import notice
from zeropoint.text.streaming import REPLACEMENT_CHARACTER
from zeropoint.text.tokenizer import Tokenizer

END_TOKEN = "<|endoftext|>"
DEFAULT_BPE_SIZE = 4096
MAX_VOCAB_SIZE = 1_000_000

# The end token, and then: the unknown token and one character, or every byte.
_SMALLEST_SIZES = {"char": 3, "bpe": 257}


def train_tokenizer(texts: Iterable[str], kind: str, vocab_size: int | None = None) -> Tokenizer:
    """A tokenizer of at most `vocab_size` tokens, of which id 0 is the end token.

    "char" has a token for each character in `texts`, and reads any other as U+FFFD, with a notice.
    "bpe" is byte-level, so it can encode every text; its default size is 4,096.
    """
    if kind not in _SMALLEST_SIZES:
        raise ZeroPointError(f'A new tokenizer is "char" or "bpe", not {kind!r}.')
    if vocab_size is not None and not _SMALLEST_SIZES[kind] <= vocab_size <= MAX_VOCAB_SIZE:
        raise ZeroPointError(
            f"The vocabulary size of a {kind} tokenizer must be from {_SMALLEST_SIZES[kind]} "
            f"to {MAX_VOCAB_SIZE:,}, not {vocab_size}."
        )
    if kind == "char":
        backend = _train_characters(texts, vocab_size or MAX_VOCAB_SIZE)
    else:
        backend = _train_bpe(texts, vocab_size or DEFAULT_BPE_SIZE)
    return Tokenizer(backend, {"eos_token": END_TOKEN})


def _train_characters(texts: Iterable[str], vocab_size: int) -> tokenizers.Tokenizer:
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(text)
    del counts[REPLACEMENT_CHARACTER]
    if not counts:
        raise ZeroPointError("There is no text to make a character tokenizer from.")
    kept = sorted(character for character, _ in counts.most_common(vocab_size - 2))
    if len(kept) < len(counts):
        notice(
            f"The text has {len(counts):,} different characters, and a vocabulary of "
            f"{vocab_size:,} leaves out the rarest {len(counts) - len(kept):,}."
        )
    tokens = [END_TOKEN, REPLACEMENT_CHARACTER, *kept]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    # BPE with no merges is one token a character. Without an unknown token it would drop others.
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, [], unk_token=REPLACEMENT_CHARACTER))
    backend.decoder = decoders.Fuse()
    return backend


def _train_bpe(texts: Iterable[str], vocab_size: int) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_TOKEN],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),  # Else unseen bytes would vanish.
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return backend
