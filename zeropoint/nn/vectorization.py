"""TextVectorization: strings to word ids, or to counts of words."""

import string
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from zeropoint.autograd import Tensor
from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.nn.calls import Call
from zeropoint.nn.keywords import keras_keywords, keywords_of
from zeropoint.nn.layer import Layer
from zeropoint.nn.symbols import ShapeError, as_texts, title

PADDING, UNKNOWN = "", "[UNK]"

# As in Keras, only the letters and the punctuation of ASCII are changed.
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_STRIP = str.maketrans("", "", string.punctuation)
_STANDARDIZE: dict[str, dict[int, Any]] = {
    "lower_and_strip_punctuation": {**_LOWER, **_STRIP},
    "lower": _LOWER,
    "strip_punctuation": _STRIP,
}
_SPACES = str.maketrans(string.whitespace, " " * len(string.whitespace))
_MODES = {mode: mode for mode in ("int", "multi_hot", "count", "tf_idf")}


class TextVectorization(Layer):
    """Splits texts of shape (batch,) or (batch, 1) into tokens, and looks those up.

    With `output_mode="int"` it gives (batch, length) ids: 0 pads, and 1 is an unknown token. The
    other modes give a number for each token of the vocabulary, where 0 is the unknown one.
    `standardize` and `split` may also be None, or functions of one string.
    """

    def __init__(
        self,
        max_tokens: int | None = None,
        standardize: str | Callable[[str], str] | None = "lower_and_strip_punctuation",
        split: str | Callable[[str], list[str]] | None = "whitespace",
        ngrams: int | Sequence[int] | None = None,
        output_mode: str = "int",
        output_sequence_length: int | None = None,
        pad_to_max_tokens: bool = False,
        vocabulary: Sequence[str] | None = None,
        idf_weights: Sequence[float] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.output_mode = checks.choice("output_mode", output_mode, _MODES)
        self._special = [PADDING, UNKNOWN] if self.output_mode == "int" else [UNKNOWN]
        if max_tokens is not None or pad_to_max_tokens:
            checks.integer("max_tokens", max_tokens, least=len(self._special) + 1)
        if output_sequence_length is not None:
            checks.integer("output_sequence_length", output_sequence_length)
            if self.output_mode != "int":
                raise ZeroPointError('output_sequence_length needs output_mode="int".')
        self.max_tokens, self.pad_to_max_tokens = max_tokens, pad_to_max_tokens
        self.output_sequence_length = output_sequence_length
        # Otherwise the longest text of a batch decides how much padding the others get.
        self.per_example = self.output_mode != "int" or output_sequence_length is not None
        self._standardize: Any = standardize
        if not (standardize is None or callable(standardize)):
            self._standardize = checks.choice("standardize", standardize, _STANDARDIZE)
        self._split: Any = split
        if not (split is None or callable(split)):
            self._split = checks.choice("split", split, {"whitespace": _words, "character": list})
        if not isinstance(ngrams, list | tuple):
            ngrams = range(
                1, checks.integer("ngrams", 1 if ngrams is None else ngrams, most=99) + 1
            )
        self._ngrams = [checks.integer("Each of ngrams", n) for n in ngrams]
        self._ids: dict[str, int] = {}
        self._idf: np.ndarray | None = None
        if vocabulary is not None:
            self.set_vocabulary(vocabulary, idf_weights)

    @keras_keywords
    def adapt(self, data: Any, batch_size: int | None = None) -> None:
        """Take the commonest tokens of some texts, or of an iterable of batches of them.

        `batch_size` changes nothing.
        """
        counts, documents, total = Counter[str](), Counter[str](), 0
        is_whole = hasattr(data, "__array__") or isinstance(data, str)
        for batch in [data] if is_whole or not isinstance(data, Iterable) else data:
            for text in as_texts(batch, "adapt's data").ravel():
                counts.update(tokens := self._tokens(text))
                documents.update(set(tokens))
                total += 1
        ranked = sorted(counts.keys() - {PADDING, UNKNOWN}, key=lambda t: (counts[t], t))[::-1]
        kept = ranked[: self.max_tokens and self.max_tokens - len(self._special)]
        if not kept:
            raise ZeroPointError(f"adapt found no token in {total} text(s).")
        idf = [float(np.log1p(total / (1 + documents[token]))) for token in kept]
        self.set_vocabulary(kept, idf if self.output_mode == "tf_idf" else None)

    def set_vocabulary(
        self, vocabulary: Sequence[str], idf_weights: Sequence[float] | None = None
    ) -> None:
        """Use these tokens, which may start with the special ones. "tf_idf" needs their weights."""
        checks.instance("vocabulary", vocabulary, list | tuple | np.ndarray, "a list of strings")
        given = [str(token) for token in as_texts(vocabulary, "vocabulary").ravel()]
        has_special = given[: len(self._special)] == self._special
        tokens = given if has_special else self._special + given
        if repeated := [repr(token) for token, n in Counter(tokens).items() if n > 1]:
            raise ZeroPointError(f"The vocabulary repeats or misplaces {listing(repeated)}.")
        if len(tokens) > (self.max_tokens or len(tokens)):
            raise ZeroPointError(
                f"The vocabulary has {len(tokens)} tokens with the special ones, and max_tokens is "
                f"{self.max_tokens}."
            )
        idf = None if idf_weights is None else np.asarray(idf_weights, np.float32)
        if (() if idf is None else idf.shape) != (
            (len(given),) if self.output_mode == "tf_idf" else ()
        ):
            raise ZeroPointError('Give idf_weights, one a token, with output_mode="tf_idf" alone.')
        if idf is not None and not has_special:
            idf = np.insert(idf, 0, idf.mean())
        self._ids, self._idf = {token: index for index, token in enumerate(tokens)}, idf
        if type(self).__init__ is TextVectorization.__init__:  # Saving repeats this call.
            maker, args, kwargs = self._made_by
            named = dict(zip(keywords_of(maker.__init__)[0], args, strict=False))
            self._made_by = Call(maker, (), named | kwargs | self._learned())

    def get_vocabulary(self, include_special_tokens: bool = True) -> list[str]:
        """The tokens, in the order of their ids."""
        return list(self._ids)[0 if include_special_tokens else len(self._special) :]

    def vocabulary_size(self) -> int:
        """The number of tokens, with the special ones."""
        return len(self._ids)

    def forward(self, texts: Any) -> Any:
        if not self._ids:
            raise ShapeError(f"{title(self)} has no vocabulary yet. Call its adapt(texts) first.")
        texts = as_texts(texts, f"The input of {title(self)}")
        if texts.shape[1:] not in ((), (1,)):
            raise ShapeError(f"{title(self)} takes one text for each example, not {texts.shape}.")
        unknown, length = self._ids[UNKNOWN], self.output_sequence_length
        rows = [[self._ids.get(t, unknown) for t in self._tokens(x)[:length]] for x in texts.flat]
        if self.output_mode == "int":
            ids = np.zeros((len(rows), length or max([1, *map(len, rows)])), np.int64)
            for target, row in zip(ids, rows, strict=True):
                target[: len(row)] = row
            return ids if texts.ndim else ids[0]
        width = self.max_tokens if self.pad_to_max_tokens else None
        counts = np.zeros((len(rows), width or len(self._ids)), np.float32)
        for count, row in zip(counts, rows, strict=True):
            np.add.at(count, row, 1)
        if self.output_mode == "multi_hot":
            np.minimum(counts, 1, out=counts)
        elif self._idf is not None:
            counts[:, : len(self._idf)] *= self._idf
        return Tensor(counts if texts.ndim else counts[0])

    def _learned(self) -> dict[str, Any]:
        """The arguments of `set_vocabulary` that give a new layer this one's vocabulary."""
        idf = None if self._idf is None else self._idf.tolist()
        return {"vocabulary": self.get_vocabulary(), "idf_weights": idf}

    def _tokens(self, text: str) -> list[str]:
        if callable(self._standardize):
            text = self._standardize(text)
            checks.instance("What standardize gives", text, str, "a string")
        elif self._standardize is not None:
            text = text.translate(self._standardize)
        words = [text] if self._split is None else list(self._split(text))
        if self._ngrams == [1]:
            return words
        return [" ".join(words[i : i + n]) for n in self._ngrams for i in range(len(words) - n + 1)]


def _words(text: str) -> list[str]:
    return [word for word in text.translate(_SPACES).split(" ") if word]
