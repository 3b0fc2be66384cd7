"""ZeroPoint: the one class for causal language models."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike

from zeropoint.api import adapters, checkpoint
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
from zeropoint.hub.tensors import TensorReader
from zeropoint.inference.engine import Engine
from zeropoint.inference.generation import Generation, in_order
from zeropoint.inference.prompts import Prompt, Prompter, Replier, Tools
from zeropoint.inference.replies import Completion, Reply
from zeropoint.inference.requests import Constraint, Request
from zeropoint.inference.sampling import Keywords, Options, ignored_keys
from zeropoint.inference.steps import Predictor
from zeropoint.models.architectures import find_architecture
from zeropoint.models.cache import Cache, checked_dtype
from zeropoint.models.cache_files import CacheFile, Origin
from zeropoint.models.decoder import Decoder, as_batch, with_right_padding
from zeropoint.models.layers import OutputLayer
from zeropoint.models.weights import fingerprint, fold_tied
from zeropoint.nn import lora
from zeropoint.nn.initializers import normal
from zeropoint.nn.parameter import deferred_weights
from zeropoint.text.tokenizer_files import load_tokenizer

if TYPE_CHECKING:
    from zeropoint.data import Examples
    from zeropoint.data.files import Dataset
    from zeropoint.training.config import TrainConfig
    from zeropoint.training.objectives.next_token import NextToken

Messages = Sequence[Mapping[str, Any]]

GENERATION_CONFIG = "generation_config.json"
_HEAD = "lm_head.weight"
_MOST_ALTERNATIVES = 100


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
                self.lm_head = OutputLayer(width, vocab_size, self.model.logit_cap)
            self.lm_head.weight = self.model.embed_tokens.weight
        else:
            self.lm_head = OutputLayer(
                width, vocab_size, self.model.logit_cap, normal(config.number("initializer_range"))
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

    def _adapted(self, source: str | PathLike[str] | Checkpoint) -> Self:
        """A model with the adapter in `source`, for inference on this model's very weights."""
        found = source if isinstance(source, Checkpoint) else checkpoint.find(source)
        if found.adapter is None:
            raise ZeroPointError(f"{found.source.name} is a whole model, and not an adapter.")
        found.check_base(self._provenance.address(self).fingerprint)
        model = lora.sharing_weights(self, self.tokenizer, self._provenance)
        model.tokenizer = load_tokenizer(found.source_of("tokenizer.json"))
        model._read_extras(found)
        model._load_adapter(found.source, found.adapter, adapters.open_weights(found.source))
        return model

    def _report_ignored(self, asker: str) -> None:
        """Name, once each, the keys of `generation_config` that generation doesn't follow."""
        ignored = ignored_keys(self.generation_config, self.context)
        if new := [key for key in ignored if key not in self._named_as_ignored]:
            self._named_as_ignored = self._named_as_ignored.union(new)
            notice(f"{asker} asks for {listing(new)}, which ZeroPoint's generation lacks.")

    def _match_weights(self, files: TensorReader, where: str) -> dict[str, str]:
        names = self._architecture.names
        found, embedding = names.found(files), names.stored("model.embed_tokens.weight")
        found = {k: x for k, x in found.items() if not k.startswith(self.model.unused_weights)}
        if self.config["tie_word_embeddings"] and not fold_tied(files, found, _HEAD, embedding):
            self.config["tie_word_embeddings"] = False
            vocab_size, width = self.lm_head.weight.shape
            with deferred_weights():
                self.lm_head = OutputLayer(width, vocab_size, self.model.logit_cap).eval()
        return found

    def _objective(self, given: TrainConfig, data: Dataset) -> NextToken:
        from zeropoint.training.objectives.preferences import objective_for  # slow to import

        end_token = next(iter(self._end_tokens()), None)
        return objective_for(given, data)(self, self._require_tokenizer(), end_token)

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
        batch, mask = as_batch(ids, attention_mask)
        self.model.check_cache(cache, len(batch))
        cache.origin = cache.origin or self._origin()
        return with_right_padding(
            lambda ids, count: Tensor(self._predictor.logits(ids, count, cache)), batch, mask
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

    @overload
    def score(self, text: str, prompt: str | Messages | None = None) -> np.ndarray: ...

    @overload
    def score(self, text: list[str], prompt: Any = None) -> list[np.ndarray]: ...

    @overload
    def score(self, text: str, prompt: list[str] | list[Messages]) -> list[np.ndarray]: ...

    def score(self, text: str | list[str], prompt: Any = None) -> np.ndarray | list[np.ndarray]:
        """The log-probability of each token of `text`: after its first, or after a `prompt`.

        A prompt is a str or messages. Either argument may be a list, which gives a list.
        """
        prompter, are_lists = (
            self._prompter(),
            (isinstance(text, list | tuple), _is_several(prompt)),
        )
        if all(are_lists) and len(text) != len(prompt):
            raise ZeroPointError(f"There are {len(text)} texts, and {len(prompt)} prompts.")
        count = len(text) if are_lists[0] else len(prompt) if are_lists[1] else 1
        texts: Sequence[Any] = text if are_lists[0] else [text] * count
        if are_lists[1]:
            prompts: Iterable[Prompt | None] = map(prompter.either, prompt)
        else:
            prompts = itertools.repeat(None if prompt is None else prompter.either(prompt), count)
        scores = [np.zeros(0, np.float32)] * count
        places: dict[Request, int] = {}

        def requests() -> Iterator[Request]:
            for index, (one, before) in enumerate(zip(texts, prompts, strict=True)):
                if before is None:
                    ids, start = prompter.tokenizer.encode_prompt(one, self.context), 1
                elif start := len(before.ids):
                    ids = [*before.ids, *prompter.after(before, one)]
                else:
                    raise ZeroPointError("The prompt is empty, and the model has no start token.")
                if len(self._predictor.checked(ids)) > start:
                    places[request := Request(self._predictor, ids, start, 0)] = index
                    yield request

        for request in self._engine(remembers=False).results(requests()):
            scores[places.pop(request)] = np.array(request.logprobs, np.float32)
        return scores if any(are_lists) else scores[0]

    # Caches

    def new_cache(self, batch_size: int = 1, dtype: str = "float32") -> Cache:
        """An empty cache for `batch_size` sequences. As "float16", it is about half the size."""
        size = checks.integer("batch_size", batch_size)
        return self.model.new_cache(size, checked_dtype("dtype", dtype))

    def prefill(
        self,
        prompt: str | Messages,
        cache: Cache | None = None,
        *,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Cache:
        """Read a text or messages into a cache. A later call with it reads only what is new."""
        ids = self._predictor.checked(self._prompter(tools, chat_template_kwargs).opening(prompt))
        engine = self._engine(cache=self.new_cache() if cache is None else cache)
        with engine.cache.locked():
            list(engine.results([Request(self._predictor, ids, len(ids))]))
        return engine.cache

    def load_cache(self, path: str | PathLike[str]) -> Cache:
        """The cache that `cache.save` wrote, which must be from these weights and this config."""
        file = CacheFile(path)
        if file.origin is not None:
            then, now = {**self._architecture.defaults, **file.origin.config}, self.config
            changed = Settings(
                {key: True for key in then | now if then.get(key) != now.get(key)}, ""
            )
            inert = checkpoint.inert_keys(Settings(now, ""))
            if keys := changed.unread([*inert, "quantization_config", "initializer_range"]):
                raise ZeroPointError(
                    f"{path} is another model's cache: the configs differ in {listing(keys)}. "
                    "Make a new one with this model."
                )
            if file.origin.weights != self._origin().weights:
                raise ZeroPointError(
                    f"{path} is another model's cache: it was made with other weights, another "
                    f"adapter or another {checks.option('dtype')}. Make a new one with this model."
                )
        cache = self.new_cache(len(file.tokens), file.dtype)
        cache.fill(file)
        return cache

    def _origin(self) -> Origin:
        scales = {f" {x.settings.scale:g}" for x in lora.adapters(self.model).values()}
        weights = fingerprint(self.model, with_adapters=True) + "".join(sorted(scales))
        return Origin(weights, self.config)

    # Generation

    @overload
    def generate(
        self, prompt: str, *, cache: Cache | None = None, **options: Unpack[Keywords]
    ) -> str: ...

    @overload
    def generate(
        self, prompt: list[str], *, cache: None = None, **options: Unpack[Keywords]
    ) -> list[str]: ...

    def generate(
        self, prompt: str | list[str], *, cache: Cache | None = None, **options: Unpack[Keywords]
    ) -> str | list[str]:
        """The continuation of a prompt, or of each in a list of any length.

        Options that are left out come from `generation_config`. Failing that: greedy, with no
        filters, for 256 tokens or as many as fit. A temperature above 0 turns sampling on.
        """
        if not isinstance(prompt, list | tuple):
            return "".join(self.stream(prompt, cache=cache, **options))
        replies = self._replies(map(self._prompter().text, prompt), options, cache)
        return [reply.text for reply in replies]

    def stream(
        self, prompt: str, *, cache: Cache | None = None, **options: Unpack[Keywords]
    ) -> Generation:
        """An iterator of pieces of text that join to what `generate` returns."""
        return self._generation(self._prompter().text(prompt), options, cache)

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
        prompter = self._prompter(tools, chat_template_kwargs)
        first = messages[0] if isinstance(messages, list | tuple) and messages else None
        if not isinstance(first, list | tuple):
            reply = self._generation(prompter.chat(messages), options, cache)
            return reply if stream else "".join(reply)
        if stream or cache is not None:
            raise ZeroPointError("stream and cache are for one conversation, and this is a list.")
        return [reply.text for reply in self._replies(map(prompter.chat, messages), options)]

    @overload
    def complete(self, prompt: str | Messages, **options: Any) -> Completion: ...

    @overload
    def complete(self, prompt: list[str] | list[Messages], **options: Any) -> list[Completion]: ...

    def complete(  # type: ignore[misc]
        self,
        prompt: str | Messages | list[str] | list[Messages],
        *,
        logprobs: int | None = None,
        cache: Cache | None = None,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[Keywords],
    ) -> Completion | list[Completion]:
        """Like `generate` for a str and `chat` for messages, but with all that is known of it.

        With `logprobs=N`, each token comes with its log-probability and the N likeliest tokens'.
        """
        prompter = self._prompter(tools, chat_template_kwargs)
        if _is_several(prompt):
            replies = self._replies(map(prompter.either, prompt), options, cache, logprobs)
            return [reply.completion() for reply in replies]
        generation = self._generation(prompter.either(prompt), options, cache, logprobs)
        list(generation)
        return generation.reply.completion()

    def _generation(
        self, prompt: Prompt, keywords: Keywords, cache: Cache | None, logprobs: int | None = None
    ) -> Generation:
        replier = self._replier(keywords, logprobs, prompt.ends_of_turn or ())
        reply = replier.reply(prompt)
        engine = self._engine(1, replier.options.cache_dtype, cache, remembers=cache is not None)
        return Generation(engine, reply)

    def _replies(
        self,
        prompts: Iterable[Prompt],
        keywords: Keywords,
        cache: Cache | None = None,
        logprobs: int | None = None,
    ) -> Iterator[Reply]:
        """The finished replies, in order. All prompts are checked before any work."""
        if cache is not None:
            raise ZeroPointError("cache is for one prompt, and this is a list.")
        prompts = list(prompts)
        ends = {end for prompt in prompts for end in prompt.ends_of_turn or ()}
        replier = self._replier(keywords, logprobs, ends)
        for prompt in prompts:
            replier.check(prompt)
        options = replier.options
        engine = self._engine(options.batch_size, options.cache_dtype, remembers=False)
        return in_order(engine, map(replier.reply, prompts, itertools.count()))

    def _reply(
        self,
        prompt: Any,
        keywords: Keywords,
        *,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        logprobs: int | None = None,
        index: int = 0,
        constraint: Constraint | None = None,
    ) -> Reply:
        """A reply to a str, to messages or to ids, whose request is ready for an engine."""
        if isinstance(prompt, list) and prompt and all(type(x) is int for x in prompt):
            encoded = Prompt(prompt)
        else:
            encoded = self._prompter(tools, chat_template_kwargs).either(prompt)
        replier = self._replier(keywords, logprobs, encoded.ends_of_turn or (), constraint)
        return replier.reply(encoded, index)

    def _replier(
        self,
        keywords: Keywords,
        logprobs: int | None = None,
        ends_of_turn: Iterable[int] = (),
        constraint: Constraint | None = None,
    ) -> Replier:
        tokenizer, options = (
            self._require_tokenizer(),
            Options.settle(keywords, self.generation_config),
        )
        self._report_ignored("generation_config")
        if not options.do_sample and any(map(keywords.get, ("top_k", "top_p", "min_p"))):
            filters = listing(map(checks.option, ("top_k", "top_p", "min_p")))
            notice(f"{filters} do nothing without sampling. Give a temperature.")
        if logprobs is not None:
            logprobs = checks.integer("logprobs", logprobs, 0, _MOST_ALTERNATIVES)
        for token, _ in options.logit_bias:
            name = f"Each id of {checks.option('logit_bias')}"
            checks.integer(name, token, 0, tokenizer.vocab_size - 1)
        ends = self._end_tokens()
        if options.constraint:
            from zeropoint.inference.constraints import compile_constraint  # It is slow to import.

            constraint = compile_constraint(tokenizer, [*ends, *ends_of_turn], **options.constraint)
        return Replier(self._predictor, tokenizer, options, ends, logprobs, constraint)

    def _engine(
        self,
        batch_size: int | None = None,
        cache_dtype: str | None = None,
        cache: Cache | None = None,
        remembers: bool = True,
    ) -> Engine:
        """An engine for this model. A given cache starts again if it came from other weights."""
        if cache is not None:
            self.model.check_cache(cache, 1)
            if cache_dtype not in (None, cache.dtype):
                raise ZeroPointError(
                    f"cache_dtype is {cache_dtype}, and the cache is {cache.dtype}. Leave it out."
                )
            with cache.locked():
                origin = self._origin()
                if cache.origin is not None and cache.origin.weights != origin.weights:
                    cache.restart(self.model.new_cache(1, cache.dtype).layers)
                cache.origin = origin
        return Engine(self._predictor, batch_size, cache_dtype or "float32", cache, remembers)

    @property
    def _predictor(self) -> Predictor:
        return Predictor(self.model, self.lm_head)

    def _prompter(
        self, tools: Tools | None = None, variables: Mapping[str, Any] | None = None
    ) -> Prompter:
        return Prompter(self._require_tokenizer(), self.context, tools, variables)

    def _end_tokens(self) -> list[int]:
        """Every id that the tokenizer or either config names as ending a text."""
        tokens = [self._require_tokenizer().eos_token_id]
        for config in (self.generation_config, self.config):
            named = config.get("eos_token_id")
            tokens += named if isinstance(named, list) else [named]
        vocabulary = range(len(self.lm_head.weight))
        return [token for token in tokens if isinstance(token, int) and token in vocabulary]


def _is_several(prompt: Any) -> bool:
    """Whether it is a list of prompts or of conversations, and not one list of messages."""
    return isinstance(prompt, list | tuple) and not (prompt and isinstance(prompt[0], Mapping))
