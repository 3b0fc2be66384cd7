"""ZeroPoint: the one class for causal language models."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike

from zeropoint.api.checkpoint import GENERATION_KEYS, Checkpoint
from zeropoint.api.kinds import DECODER, require_kind, wrong_kind
from zeropoint.api.pretrained import Pretrained
from zeropoint.api.spec import CheckpointSpec
from zeropoint.autograd import Tensor
from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.base.notices import notice
from zeropoint.base.settings import Settings
from zeropoint.base.threads import using_threads
from zeropoint.functional.checks import as_indices
from zeropoint.functional.losses import LOGITS_AT_ONCE
from zeropoint.hub.tensors import TensorFiles
from zeropoint.inference.generation import PREFILL_CHUNK, Generation
from zeropoint.inference.sampling import Keywords, Options, ignored_keys
from zeropoint.inference.steps import Predictor
from zeropoint.kernels.numpy.losses import cross_entropy_in_place
from zeropoint.models.architectures import find_architecture
from zeropoint.models.cache import Cache, checked_dtype
from zeropoint.models.decoder import Decoder, as_batch, with_right_padding
from zeropoint.models.weights import fold_tied
from zeropoint.nn.initializers import normal
from zeropoint.nn.linear import Linear
from zeropoint.nn.parameter import deferred_weights

if TYPE_CHECKING:
    from zeropoint.data import Examples
    from zeropoint.data.files import Dataset
    from zeropoint.training.config import TrainConfig
    from zeropoint.training.objectives.next_token import NextToken

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]

GENERATION_CONFIG = "generation_config.json"
_HEAD = "lm_head.weight"


class ZeroPoint(Pretrained):
    """A causal language model. Make one with `from_pretrained` or `from_config`.

    `config` and `generation_config` are dicts with the keys of the files of those names.
    """

    def __init__(self, config: Settings) -> None:
        require_kind(config, DECODER)
        self._architecture = find_architecture(config)
        config.set_defaults(self._architecture.defaults)
        super().__init__(config)
        self.generation_config: dict[str, Any] = {}
        self._named_as_ignored: frozenset[str] = frozenset()
        self.model: Decoder = self._architecture.build(config)
        vocab_size, width = self.model.embed_tokens.weight.shape
        if config.flag("tie_word_embeddings"):
            with deferred_weights():
                self.lm_head = Linear(width, vocab_size, bias=False)
            self.lm_head.weight = self.model.embed_tokens.weight
        else:
            self.lm_head = Linear(
                width, vocab_size, False, normal(config.number("initializer_range"))
            )
            self.lm_head.weight._sensitive = True
        self.eval()

    embed = classify = fill_mask = wrong_kind(DECODER)

    # Checkpoints and training

    @property
    def _spec(self) -> CheckpointSpec:
        chats = self.tokenizer is not None and self.tokenizer.chat_template is not None
        return CheckpointSpec(
            self._architecture.class_name,
            self.config,
            self._architecture.names,
            self._provenance,
            self.tokenizer,
            backbone=self,
            files={GENERATION_CONFIG: self.generation_config} if self.generation_config else {},
            usage="chat" if chats else "language_model",
        )

    def _read_extras(self, found: Checkpoint) -> None:
        source = found.source_of(GENERATION_CONFIG)
        if (config := source.read_json(GENERATION_CONFIG)) is None:
            config = {k: self.config[k] for k in GENERATION_KEYS if self.config.get(k) is not None}
        self.generation_config = config
        self._report_ignored(source.name)

    def _report_ignored(self, asker: str) -> None:
        """Name, once each, the keys of `generation_config` that generation doesn't follow."""
        ignored = ignored_keys(self.generation_config, self.context)
        if new := [key for key in ignored if key not in self._named_as_ignored]:
            self._named_as_ignored = self._named_as_ignored.union(new)
            notice(f"{asker} asks for {listing(new)}, which ZeroPoint's generation lacks.")

    def _match_weights(self, files: TensorFiles, where: str) -> dict[str, str]:
        names = self._architecture.names
        found, embedding = names.found(files), names.stored("model.embed_tokens.weight")
        if self.config["tie_word_embeddings"] and not fold_tied(files, found, _HEAD, embedding):
            self.config["tie_word_embeddings"] = False
            vocab_size, width = self.lm_head.weight.shape
            with deferred_weights():
                self.lm_head = Linear(width, vocab_size, bias=False).eval()
        return found

    def _objective(self, given: TrainConfig, data: Dataset) -> NextToken:
        from zeropoint.training.objectives.next_token import NextToken  # Generation needn't wait.

        return NextToken(self, self._require_tokenizer(), next(iter(self._end_tokens()), None))

    def _keep_chat_format(self, examples: Examples) -> None:
        """Make generation, here and in transformers, agree with what `examples` teach."""
        taught = examples.taught
        if taught.templates:
            self.tokenizer = copy.copy(self._require_tokenizer())  # Another model may share it.
            self.tokenizer.set_templates(taught.templates)
        named = (self.generation_config or self.config).get("eos_token_id")
        if not all(t in (named if isinstance(named, list) else [named]) for t in taught.end_ids):
            ends = dict.fromkeys([*self._end_tokens(), *sorted(taught.end_ids)])
            self.generation_config = self.generation_config | {"eos_token_id": list(ends)}

    # Logits and losses

    @property
    def context(self) -> int | None:
        """The most tokens that a sequence may have, or None if there is no limit."""
        return self.model.context

    def forward(
        self, ids: ArrayLike, attention_mask: ArrayLike | None = None, cache: Cache | None = None
    ) -> Tensor:
        """Ids (batch, time) to logits (batch, time, vocab). A cache is advanced.

        The mask is 1 for a token and 0 for padding, which may stand anywhere and changes nothing.
        """
        if cache is None:
            with using_threads():
                return self.lm_head(self.model(ids, attention_mask))
        return with_right_padding(
            lambda ids, count: Tensor(self._predictor.logits(ids, count, cache)),
            *as_batch(ids, attention_mask),
        )

    def loss(
        self,
        ids: ArrayLike,
        labels: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
    ) -> Tensor:
        """The mean loss of predicting each label (by default, each id) from the ids before it.

        Labels line up with the ids. Padding and labels of -100 are left out.
        """
        from zeropoint.training.objectives.next_token import next_token_loss

        return next_token_loss(self, ids, labels, attention_mask)

    def score(self, text: str) -> np.ndarray:
        """The log-probability of each token of `text` after the first."""
        ids = np.array([self._require_tokenizer().encode_prompt(text, self.context)], np.int64)
        self.model.check_length(ids.size)
        inputs, cache, scores = ids[:, :-1], self.new_cache(), [np.zeros(0, np.float32)]
        targets = as_indices(ids[0, 1:], len(self.lm_head.weight), "Ids")
        step = max(min(PREFILL_CHUNK, LOGITS_AT_ONCE // len(self.lm_head.weight)), 1)
        for start in range(0, len(targets), step):
            logits = self(inputs[:, start : start + step], cache=cache).data[0]
            scores.append(-cross_entropy_in_place(logits, targets[start : start + step]))
        return np.concatenate(scores)

    # Decoding

    def new_cache(self, batch_size: int = 1, dtype: str = "float32") -> Cache:
        """An empty cache for `batch_size` sequences. As "float16", it is about half the size."""
        size = checks.integer("batch_size", batch_size)
        return self.model.new_cache(size, checked_dtype("dtype", dtype))

    @property
    def _predictor(self) -> Predictor:
        return Predictor(self.model, self.lm_head)

    @overload
    def generate(self, prompt: str, **options: Unpack[Keywords]) -> str: ...

    @overload
    def generate(self, prompt: list[str], **options: Unpack[Keywords]) -> list[str]: ...

    def generate(self, prompt: str | list[str], **options: Unpack[Keywords]) -> str | list[str]:
        """The continuation of a prompt, or of each in a list, which runs as one batch.

        Options that are left out come from `generation_config`. Failing that: greedy, with no
        filters, for 256 tokens or as many as fit. A temperature above 0 turns sampling on.
        """
        if not isinstance(prompt, list | tuple):
            return "".join(self.stream(prompt, **options))
        prompts = [self._encode(text) for text in prompt]
        return self._generation(prompts, options).texts() if prompts else []

    def stream(self, prompt: str, **options: Unpack[Keywords]) -> Generation:
        """An iterator of pieces of text that join to what `generate` returns."""
        return self._generation([self._encode(prompt)], options)

    @overload
    def chat(
        self,
        messages: Messages,
        *,
        stream: Literal[False] = False,
        cache: Cache | None = None,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[Keywords],
    ) -> str: ...

    @overload
    def chat(
        self,
        messages: Messages,
        *,
        stream: Literal[True],
        cache: Cache | None = None,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[Keywords],
    ) -> Generation: ...

    @overload
    def chat(
        self,
        messages: Sequence[Messages],
        *,
        stream: Literal[False] = False,
        cache: None = None,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[Keywords],
    ) -> list[str]: ...

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        *,
        stream: bool = False,
        cache: Cache | None = None,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[Keywords],
    ) -> str | list[str] | Iterator[str]:
        """The assistant's reply to `[{"role": ..., "content": ...}, ...]`, or to each of a list.

        `tools` are JSON schemas, and `chat_template_kwargs` are variables for the template.
        Pass the same `new_cache()` with each turn, and only what is new will be read.
        """
        checks.instance("stream", stream, int | None, "True or False")
        checks.instance("chat_template_kwargs", chat_template_kwargs, Mapping | None, "a dict")
        first = messages[0] if isinstance(messages, list | tuple) and messages else None
        is_batch = isinstance(first, list | tuple)
        if is_batch and (stream or cache is not None):
            raise ZeroPointError("stream and cache are for one conversation, and this is a list.")
        if cache is not None:
            self.model.check_cache(cache, 1)
        prompts, ends = self._require_tokenizer().chat_prompts(
            messages if is_batch else [messages], tools, chat_template_kwargs, self.context
        )
        reply = self._generation(prompts, options, cache, ends)
        if is_batch:
            return reply.texts()
        return reply if stream else "".join(reply)

    def _generation(
        self,
        prompts: list[list[int]],
        options: Keywords,
        cache: Cache | None = None,
        ends_of_turn: Sequence[int] = (),
    ) -> Generation:
        if not all(prompts):
            raise ZeroPointError(
                "The prompt is empty, and the model has no start token. Give text."
            )
        settled = Options.settle(options, self.generation_config)
        self._report_ignored("generation_config")
        if not settled.do_sample and any(map(options.get, ("top_k", "top_p", "min_p"))):
            filters = listing(map(checks.option, ("top_k", "top_p", "min_p")))
            notice(f"{filters} do nothing without sampling. Give a temperature.")
        ends = [*self._end_tokens(), *ends_of_turn]
        return Generation(self._predictor, self._require_tokenizer(), prompts, settled, ends, cache)

    def _end_tokens(self) -> list[int]:
        """Every id that the tokenizer or either config names as ending a text."""
        tokens = [self._require_tokenizer().eos_token_id]
        for config in (self.generation_config, self.config):
            named = config.get("eos_token_id")
            tokens += named if isinstance(named, list) else [named]
        vocabulary = range(len(self.lm_head.weight))
        return [token for token in tokens if isinstance(token, int) and token in vocabulary]

    def _encode(self, prompt: str) -> list[int]:
        if isinstance(prompt, Mapping):
            raise ZeroPointError("A prompt must be a str. For a list of messages, use chat.")
        tokenizer = self._require_tokenizer()
        start = tokenizer.bos_token_id
        return tokenizer.encode_prompt(prompt, self.context) or ([] if start is None else [start])
