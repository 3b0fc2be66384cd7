"""Bert: the public class for encoders."""

from __future__ import annotations

from collections.abc import Iterable
from os import PathLike
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from zeropoint import functional as F
from zeropoint.api.adapters import KEY_PREFIX
from zeropoint.api.checkpoint import Checkpoint
from zeropoint.api.kinds import ENCODER, require_kind, wrong_kind
from zeropoint.api.pretrained import Pretrained
from zeropoint.api.sentences import MODULES, SentenceFiles
from zeropoint.api.spec import CheckpointSpec
from zeropoint.autograd import Tensor
from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.notices import notice
from zeropoint.base.settings import Settings
from zeropoint.functional.packed import row_starts
from zeropoint.hub.layout import CONFIG
from zeropoint.hub.source import Source
from zeropoint.hub.tensors import TensorFiles, TensorReader
from zeropoint.kernels.arrays import to_host
from zeropoint.models.encoders.names import EncoderNames
from zeropoint.models.encoders.network import (
    HEAD_CLASSES,
    LABEL_KEYS,
    BertNetwork,
    label_config,
    read_labels,
)
from zeropoint.models.weights import fold_tied
from zeropoint.nn import Module, lora
from zeropoint.text.batching import Pair, Tokens, as_texts, encode_each
from zeropoint.text.entities import entities, windows
from zeropoint.training.objectives.base import TrainingObjective, map_rows

if TYPE_CHECKING:
    from zeropoint.data.files import Dataset
    from zeropoint.training.config import TrainConfig

# An adapter has no config.json, and PEFT's config has no place for labels.
ADAPTER_LABELS = "adapter_labels.json"
_WORDS = "word_head.transform.dense_proj.weight"  # shows that files hold a head for masked words
# For each head, PEFT's task_type and the Hub's pipeline_tag.
_TASKS = {
    "classifier": ("SEQ_CLS", "text-classification"),
    "tagger": ("TOKEN_CLS", "token-classification"),
    "word_head": (None, "fill-mask"),
    None: ("FEATURE_EXTRACTION", "feature-extraction"),
}


class Bert(BertNetwork, Pretrained):
    """An encoder with at most one head: for masked words, a classifier of texts, or a tagger.

    Make one with `from_pretrained` or `from_config`. Any of them can embed.
    """

    def __init__(self, config: Settings) -> None:
        require_kind(config, ENCODER)
        Pretrained.__init__(self, config)
        BertNetwork.__init__(self, config)
        self._sentence_files = SentenceFiles(self.model.width)

    @classmethod
    def from_pretrained(
        cls, source: str | PathLike[str], labels: Iterable[object] | None = None, **options: Any
    ) -> Self:
        """Load a model or a PEFT adapter. The `options` are those of `ZeroPoint.from_pretrained`.

        With `labels`, it gets a new classifier for them, unless it has one for just these.
        """
        wanted = None if labels is None else list(label_config(labels)["label2id"])
        model = super().from_pretrained(source, **options)
        if wanted and wanted != model.labels:
            if model.labels:
                notice(f"The classifier in {source} has other labels, so a new one replaces it.")
            model.set_labels(wanted)
        return model

    generate = stream = chat = score = wrong_kind(ENCODER)

    # Using the model

    def embed(
        self, texts: str | Iterable[str], prompt: str | None = None, prompt_name: str | None = None
    ) -> np.ndarray:
        """A float32 vector for each text, (texts, width), as a sentence-transformers repo says.

        Without its files, this is the mean of a text's last hidden states. Before each text goes
        `prompt`, or the repo's prompt of that name, or its default one.
        """
        embedder, tokenizer = self._sentence_files.embedder(), self._require_tokenizer()
        prompt = embedder.prompt(prompt, prompt_name)
        limit = min(embedder.max_length or self.context, self.context)
        rows = encode_each(
            tokenizer, (embedder.prepared(x, prompt) for x in as_texts(texts)), limit
        )
        skipped = embedder.skipped(tokenizer, prompt)
        vectors = map_rows(
            self, lambda hidden, mask: to_host(embedder(hidden, mask, skipped).data), rows
        )
        return np.array(vectors, np.float32).reshape(len(rows), embedder.width)

    def classify(self, texts: str | Iterable[str | Pair]) -> list[dict[str, float]]:
        """For each text, or tuple of two, every label's probability, the likeliest first."""
        labels = self._labels_of("classifier", "classify")
        if self.config.get("problem_type") == "regression":
            raise ZeroPointError(
                "This model predicts numbers, not labels. Use rerank or model(ids)."
            )
        if not len(logits := self._logits(as_texts(texts, pairs=True))):
            return []
        chances = F.softmax(logits) if self._picks_one_label else F.sigmoid(logits)
        return [
            {labels[number]: float(row[number]) for number in np.argsort(-row, kind="stable")}
            for row in chances.data
        ]

    def rerank(
        self, query: str, documents: str | Iterable[str], top_k: int | None = None
    ) -> list[tuple[int, float]]:
        """The index of each document and its logit for `query`, the best first.

        A classifier with two labels gives the log-odds of the second.
        """
        checks.instance("The query", query, str, "a string")
        top_k = None if top_k is None else checks.integer("top_k", top_k)
        if len(labels := self._labels_of("classifier", "rerank")) > 2:
            raise ZeroPointError(
                f"This model has {len(labels)} labels, and a reranker has one or two. Use classify "
                "on (query, document) tuples, and sort by the label that you mean."
            )
        if labels[1:] not in ([], ["1"], ["LABEL_1"]):
            notice(f"Ranking by the log-odds of the second label, {labels[1]!r:.60}.")
        logits = self._logits([(query, document) for document in as_texts(documents)])
        scores = [float(row[1] - row[0] if len(row) == 2 else row[0]) for row in logits]
        return sorted(enumerate(scores), key=lambda ranked: -ranked[1])[:top_k]

    def tag(self, text: str | Iterable[str]) -> list[Any]:
        """The entities in `text`: dicts of `label`, `text`, `start`, `end` and `score`.

        A list of texts gives a list for each. A text past the model's length is read in windows.
        """
        labels, tokenizer = self._labels_of("tagger", "tag"), self._require_tokenizer()
        tagger, texts, (before, after) = self.tagger, as_texts(text), tokenizer.markers
        assert tagger is not None

        def read(hidden: Tensor, mask: np.ndarray) -> list[np.ndarray]:
            rows = np.split(to_host(F.softmax(tagger(hidden)).data), row_starts(mask)[1:])
            return [row[len(before) :] for row in rows]

        encodings = [tokenizer.encoding(each, add_special_tokens=False) for each in texts]
        plans = [list(windows(len(x), self.context - len(before + after))) for x in encodings]
        rows = [
            Tokens([*before, *ids[seen], *after])
            for ids, plan in zip((x.ids for x in encodings), plans, strict=True)
            for seen, _ in plan
        ]
        results, found = iter(map_rows(self, read, rows)), []
        for each, encoding, plan in zip(texts, encodings, plans, strict=True):
            parts = [next(results)[kept] for _, kept in plan]
            found.append(entities(each, encoding, np.concatenate(parts), labels) if parts else [])
        return found[0] if isinstance(text, str) else found

    def fill_mask(self, text: str, top_k: int = 5) -> list[tuple[str, float]]:
        """The likeliest tokens for the one mask in `text`, with their probabilities.

        Write the mask as the model's own token, or as [MASK].
        """
        checks.integer("top_k", top_k)
        checks.instance("The text", text, str, "a string")
        if self.word_head is None:
            raise ZeroPointError(
                f"This model has no head for masked words. Use {self._uses}, or a model that has "
                "one, such as google-bert/bert-base-uncased."
            )
        tokenizer = self._require_tokenizer()
        mask_id, mask = tokenizer.mask_token_id, tokenizer.special_tokens["mask_token"]
        text = text if mask in text else text.replace("[MASK]", mask)
        if (count := tokenizer.encode(text).count(mask_id)) != 1:
            raise ZeroPointError(
                f"The text must have {mask} once, and has it {count} times. Write it, with just "
                f'those letters, for the word to guess: "Paris is the {mask} of France."'
            )
        [row] = encode_each(tokenizer, [text], self.context)
        if not len(place := np.flatnonzero(np.equal(row.ids, mask_id))):
            raise ZeroPointError(
                f"{mask} lies past this model's length of {self.context} tokens. Shorten the text."
            )
        [logits] = map_rows(self, lambda hidden, _: self._word_logits(hidden[place]).data, [row])
        chances = to_host(F.softmax(logits).data)
        best = np.argsort(-chances[: tokenizer.vocab_size], kind="stable")[:top_k]
        return [(tokenizer.decode([n], skip_special_tokens=False), float(chances[n])) for n in best]

    def _labels_of(self, head: str, call: str) -> list[str]:
        """The labels of this head, or an error if the model lacks it."""
        if self._head != head:
            remedy = {
                "classify": f"Train one with finetune and {checks.option('label_column')}",
                "rerank": "Load a reranker, such as cross-encoder/ms-marco-MiniLM-L6-v2",
                "tag": "Load a model for token classification, such as dslim/bert-base-NER",
            }
            raise ZeroPointError(f"This model has no {head}. {remedy[call]}, or use {self._uses}.")
        return read_labels(self._settings)

    @property
    def _uses(self) -> str:
        more = {"classifier": "classify", "tagger": "tag", "word_head": "fill_mask"}
        return f"embed or {more[self._head]}" if self._head else "embed"

    def _logits(self, texts: list[str | Pair]) -> np.ndarray:
        """The classifier's, (texts, labels)."""
        if self._has_new_classifier:
            notice("The classifier is new, so every label is as likely. Train it with finetune.")
        rows = encode_each(self._require_tokenizer(), texts, self.context)
        return np.array(map_rows(self, lambda *read: to_host(self._label_logits(*read).data), rows))

    # Checkpoints and training

    @property
    def _names(self) -> EncoderNames:
        return EncoderNames(self.model, self._head)

    @property
    def _spec(self) -> CheckpointSpec:
        head, files = self._head, dict(self._sentence_files.files)
        task_type, tag = _TASKS[head]
        if head == "classifier" and len(self.labels or ()) == 1:
            tag = "text-ranking"
        if self.labels and lora.adapters(self):
            files[ADAPTER_LABELS] = _label_keys(self.config)
        return CheckpointSpec(
            self.model.CLASS + (HEAD_CLASSES[head] if head else "Model"),
            self.config,
            self._names,
            self._provenance,
            self.tokenizer,
            backbone=self.model,
            heads=self._carried(),
            files=files,
            tensors=self._sentence_files.tensors,
            task_type=task_type,
            pipeline_tag=tag,
            usage="bert",
        )

    def _carried(self) -> dict[str, Module]:
        """The parts of the head that an adapter holds whole, by their names in a checkpoint."""
        modules, in_use = dict(self.named_modules()), {self._head, self.classifier and "pooler"}
        names = {
            **self.model.CARRIED,
            "classifier": "classifier",
            "tagger.classifier": "classifier",
        }
        return {
            theirs: modules[ours]
            for ours, theirs in names.items()
            if ours in modules and ours.partition(".")[0] in in_use
        }

    def _read_extras(self, found: Checkpoint) -> None:
        self._sentence_files = SentenceFiles(self.model.width, found.source_of(MODULES))

    def _match_weights(self, files: TensorReader, where: str) -> dict[str, str]:
        def holds(head: str, weight: str) -> bool:
            names = EncoderNames(self.model, head)
            return names.stored(weight) in names.found(files)

        if not self.config.get("architectures") and holds("classifier", "classifier.weight"):
            self._replace_head("classifier")
        if not self.labels:
            has_words = holds("word_head", _WORDS)
            self._replace_head("word_head" if has_words else None)
        if self.classifier is None and not holds("word_head", "pooler.dense_proj.weight"):
            self.pooler = None
        names = self._names
        found, own = names.found(files), {names.stored(name) for name, _ in self.named_parameters()}
        if self.word_head is not None:
            for part, original in ("weight", "model.words.weight"), ("bias", "word_head.bias"):
                copy = names.stored(f"word_head.decoder.{part}")
                if copy not in own and not fold_tied(files, found, copy, names.stored(original)):
                    own.add(copy)  # It is not a copy after all, which loading will report.
        unused = names.of_other_heads(found, own)
        if any(name.startswith(("classifier.", "qa_outputs.")) for name in unused):
            notice(f"The head in {where} is of a kind that ZeroPoint lacks, and is left out.")
        return {name: written for name, written in found.items() if name not in unused}

    def _match_adapter(self, source: Source, config: Settings, files: TensorFiles) -> None:
        task_type = config.get("task_type", None)
        if task_type:
            config.choice("task_type", [task for task, _ in _TASKS.values() if task])
        shapes = {name.removeprefix(KEY_PREFIX): shape for name, shape in files.shapes.items()}
        held = {id(parameter): parameter for parameter in self.parameters()}
        head = "tagger" if task_type == "TOKEN_CLS" else "classifier"
        last = "tagger.classifier.weight" if head == "tagger" else "classifier.weight"
        if shape := shapes.get(EncoderNames(self.model, head).stored(last)):
            keys = _adapter_labels(source, shape[0])
            if keys or self._head != head or len(self.labels or ()) != shape[0]:
                self._use_labels(keys or {"num_labels": shape[0]}, head)
        elif not any(name.startswith(self.model.PREFIX) for name in shapes):
            self._replace_head(None)
        elif self._head is None or (
            self.word_head is None and self._names.stored(_WORDS) in shapes
        ):
            self._replace_head("word_head")
        names = self._names
        new = {names.stored(name) for name, p in self.named_parameters() if id(p) not in held}
        if new - shapes.keys() - {names.stored("word_head.bias")}:  # That one starts at zero.
            raise ZeroPointError(
                f"The adapter in {source.name} needs a head or a pooler that neither it nor its "
                "base model holds. Train it again with that part in modules_to_save."
            )
        if isinstance(saved := config.get("modules_to_save", []), list) and "classifier" in saved:
            # PEFT matches the end of a name, and so also saves DistilBERT's pre_classifier.
            config.values["modules_to_save"] = [*saved, "pre_classifier"]

    def _objective(self, given: TrainConfig, data: Dataset) -> TrainingObjective:
        from zeropoint.data.labelled import has_labelled_pairs
        from zeropoint.data.pairs import PairColumns
        from zeropoint.data.rows import first_row
        from zeropoint.training.objectives.contrastive import Contrastive
        from zeropoint.training.objectives.encoder import Classification, MaskedWords

        tokenizer, named = self._require_tokenizer(), (given.text_column, given.pair_column)
        if given.label_column or given.new_head:
            return Classification(self, tokenizer)
        pairs = PairColumns(*named)
        names = list(first_row(data, lambda x: pairs.is_header(x) or has_labelled_pairs(x, *named)))
        # Rows with a column of plain text may be meant for masked words.
        if has_labelled_pairs(names, *named) and (given.pair_column or "text" not in names):
            return Classification(self, tokenizer)
        if given.pair_column and self.classifier is not None:
            return Classification(self, tokenizer)
        if given.pair_column or (pairs.recognise(names) and "text" not in names):
            embedder = self._sentence_files.embedder()
            return Contrastive(self, tokenizer, embedder, self._sentence_files.spell_out)
        return (MaskedWords if self.classifier is None else Classification)(self, tokenizer)


def _label_keys(config: dict[str, Any]) -> dict[str, Any]:
    return {key: config[key] for key in LABEL_KEYS if key in config}


def _adapter_labels(source: Source, count: int) -> dict[str, Any]:
    """The LABEL_KEYS of an adapter's classifier: from our file, or from a config.json beside it."""
    if (ours := source.read_json(ADAPTER_LABELS)) is not None:
        return _label_keys(ours)
    keys = _label_keys(source.read_json(CONFIG) or {})
    return keys if len(read_labels(Settings(keys, f"{CONFIG} in {source.name}"))) == count else {}
