"""What the engine is asked to do for one sequence, and how far that has come. Ids only."""

from __future__ import annotations

from array import array
from collections.abc import Collection, Sequence
from typing import Protocol

import numpy as np

from zeropoint.base.errors import ZeroPointError
from zeropoint.inference.sampling import Options, Sampler, log_softmax
from zeropoint.inference.speculation import Drafter
from zeropoint.inference.steps import Predictor


class Constraint(Protocol):
    """Which tokens may follow, for one request."""

    def copy(self) -> Constraint: ...

    def mask(self) -> np.ndarray:
        """True for each token that is allowed next, and for end tokens where the text may end."""

    def advance(self, token: int) -> None: ...

    def forced(self) -> list[int]:
        """The tokens that must come next. It doesn't advance over them."""

    def is_finished(self) -> bool:
        """Whether nothing more can follow."""


class Request:
    """Tokens for `model` to read.

    With a number of `alternatives`, each token after the first `prompt_length` gets its entry in
    `logprobs`, and that many of the likeliest in `top_logprobs`. `reused` counts the tokens that a
    cache already held. `ended_by` says why the request is over, and if that is "error", `error` is
    the exception.
    """

    def __init__(
        self,
        model: Predictor,
        tokens: Sequence[int],
        prompt_length: int,
        alternatives: int | None = None,
    ) -> None:
        self.model, self.tokens, self.prompt_length = model, array("i", tokens), prompt_length
        self.alternatives, self.most_tokens, self.reused = alternatives, len(tokens), 0
        self.logprobs: list[float] = []
        self.top_logprobs: list[dict[int, float]] = []
        self.ended_by: str | None = None
        self.error: Exception | None = None

    @property
    def settled(self) -> int:
        """How many of the tokens have all that was asked for them."""
        if self.alternatives is None:
            return len(self.tokens)
        return self.prompt_length + len(self.logprobs)

    @property
    def awaited(self) -> range:
        """The positions whose logits it needs next. All tokens up to their end must be read."""
        if self.alternatives is None:
            return range(len(self.tokens), len(self.tokens))
        return range(self.settled - 1, len(self.tokens) - 1)

    def take(self, position: int, logits: np.ndarray) -> None:
        """Use the logits for what follows `tokens[position]`."""
        if self.alternatives is not None:
            scores, count = log_softmax(logits), min(self.alternatives, len(logits))
            best = np.argpartition(scores, -count)[-count:].tolist() if count else []
            best.sort(key=lambda token: (-scores[token], token))
            self.logprobs.append(float(scores[self.tokens[position + 1]]))
            self.top_logprobs.append({token: float(scores[token]) for token in best})

    def draft(self, most: int) -> Sequence[int]:
        """A guess at the tokens that will be chosen next."""
        return ()

    def fail(self, error: Exception) -> None:
        self.ended_by, self.error = "error", error


class Continuation(Request):
    """A prompt, and the tokens that are chosen to follow it.

    It is ended by an "end token", by its "constraint", by the "length" asked for or by the
    "context". `index` tells apart the random numbers of requests with one seed, and ids from
    `vocab_size` on are a model's spare rows, which are no tokens.
    """

    def __init__(
        self,
        model: Predictor,
        prompt: Sequence[int],
        options: Options,
        end_tokens: Collection[int],
        vocab_size: int,
        index: int = 0,
        alternatives: int | None = None,
        constraint: Constraint | None = None,
    ) -> None:
        super().__init__(model, prompt, len(prompt), alternatives)
        limit, self._limited_by = new_token_limit(len(prompt), model.decoder.context, options)
        self.most_tokens += limit
        self.end_tokens, self._vocab_size, self._constraint = end_tokens, vocab_size, constraint
        self.is_constrained = constraint is not None
        self._sampler = Sampler(options, index, end_tokens, len(prompt))
        self._drafter = Drafter() if options.speculate else None
        self._ending: str | None = None  # why no more tokens will be chosen
        self._add_forced()
        self._end_if_settled()

    @property
    def awaited(self) -> range:
        return range(self.settled - 1, len(self.tokens) - bool(self._ending))

    def take(self, position: int, logits: np.ndarray) -> None:
        logits = logits[: self._vocab_size]
        if position == len(self.tokens) - 1:
            allowed = None if self._constraint is None else self._constraint.mask()
            self._add(self._sampler.choose(logits, self.tokens, allowed))
            self._add_forced()
        super().take(position, logits)
        self._end_if_settled()

    def draft(self, most: int) -> Sequence[int]:
        if self._drafter is None or self._ending:
            return ()
        return self._drafter.draft(self.tokens, min(most, self.most_tokens - len(self.tokens) - 1))

    def _add(self, token: int) -> None:
        self.tokens.append(token)
        if token in self.end_tokens:
            self._ending = "end token"
        elif self._constraint is not None:
            self._constraint.advance(token)

    def _add_forced(self) -> None:
        """Add the tokens that need no choosing, and see whether the text is over."""
        if self._constraint is not None and not self._ending:
            for token in self._constraint.forced()[: self.most_tokens - len(self.tokens)]:
                self._add(token)
            if not self._ending and self._constraint.is_finished():
                self._ending = "constraint"
        if not self._ending and len(self.tokens) == self.most_tokens:
            self._ending = self._limited_by

    def _end_if_settled(self) -> None:
        if self.settled == len(self.tokens):
            self.ended_by = self._ending


def new_token_limit(prompt_length: int, context: int | None, options: Options) -> tuple[int, str]:
    """The most tokens to add, and what sets that. What was asked for must fit the context."""
    if not prompt_length:
        raise ZeroPointError("The prompt is empty, and the model has no start token. Give text.")
    asked = options.max_new_tokens
    limit = max(options.usual_new_tokens, options.min_new_tokens) if asked is None else asked
    if options.min_new_tokens > limit:
        raise ZeroPointError(
            f"min_new_tokens is {options.min_new_tokens}, more than max_new_tokens, {limit}."
        )
    if context is None or prompt_length + limit <= context:
        return limit, "length"
    room, needed = context - prompt_length, asked or options.min_new_tokens
    if room < max(needed, 1):
        fewer = f", or ask for at most {room} new tokens" if room > 0 else ""
        raise ZeroPointError(
            f"The prompt has {prompt_length} tokens, and with {max(needed, 1)} more it would pass "
            f"the model's context of {context}. Shorten the prompt{fewer}."
        )
    return room, "context"
