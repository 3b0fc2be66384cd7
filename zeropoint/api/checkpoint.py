"""Finding a checkpoint's files, accounting for what they say, and writing them."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from zeropoint.api import adapters
from zeropoint.api.provenance import config_hashes
from zeropoint.api.spec import CheckpointSpec
from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.base.notices import notice
from zeropoint.base.settings import Settings, write_json
from zeropoint.hub.cards import Card, write_card
from zeropoint.hub.folders import checked_path
from zeropoint.hub.layout import (
    ADAPTER_BASE,
    ADAPTER_CONFIG,
    BASE_KEY,
    CONFIG,
    FORMAT_KEY,
    QUANTIZATION_KEY,
    format_of,
    is_gguf,
    quantized_dtype,
)
from zeropoint.hub.source import Source, open_source
from zeropoint.hub.tensors import TensorReader, WeightFiles, write_tensors
from zeropoint.models import weights
from zeropoint.models.multimodal import text_config
from zeropoint.nn import Module, lora
from zeropoint.nn.parameter import deferred_weights

Model = TypeVar("Model", bound=Module)

_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
# Older configs hold these, and transformers uses them where there is no generation_config.json.
GENERATION_KEYS = (
    *("max_length", "min_length", "max_new_tokens", "min_new_tokens", "do_sample", "temperature"),
    *("top_k", "top_p", "min_p", "typical_p", "repetition_penalty", "no_repeat_ngram_size"),
    *("num_beams", "num_beam_groups", "diversity_penalty", "length_penalty", "early_stopping"),
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"),
    *("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"),
    *("num_return_sequences", "remove_invalid_values"),
)
# Patterns for the keys of config.json that a network needn't read: they are handled elsewhere, or
# change no result in transformers. Any other key that goes unread is named in a notice.
_INERT_KEYS = (
    *GENERATION_KEYS,
    *(FORMAT_KEY, "architectures", "dtype", "torch_dtype", "tokenizer_class", "*_token_id"),
    *("id2label", "label2id", "num_labels", "problem_type", "tie_word_embeddings"),
    # Notes on where the file came from.
    *("_*", "*_version", "name_or_path", "finetuning_task", "task_specific_params", "unsloth_*"),
    *("is_llama_config", "transformers.js_config", "n_ctx", "n_special", "predict_special_tokens"),
    # How transformers computes and returns the same numbers.
    *("use_cache", "return_dict*", "output_*", "attn_implementation", "gradient_checkpointing"),
    *("chunk_size_feed_forward", "pretraining_tp", "reorder_and_upcast_attn", "torchscript"),
    # Heads that we don't load, and the old spelling of rope_type.
    *("summary_*", "pooler_*", "directionality", "rope_*.type", "qa_dropout"),
    # Of encoders: how transformers starts and runs one, and what a reranker's logit is shown as.
    *("initializer_cutoff_factor", "tie_weights_", "deterministic_flash_attn", "sparse_pred*"),
    *("reference_compile", "repad_logits_with_grad", "sbert_ce_*", "sentence_transformers"),
)
# And those that are inert with just this value.
_INERT_VALUES: dict[str, Any] = {
    **dict.fromkeys(("use_sliding_window", "use_mrope", "rope_interleaved"), False),
    **dict.fromkeys(("is_encoder_decoder", "add_cross_attention", "tie_encoder_decoder"), False),
    **{"is_causal": True, "is_decoder": False, "pruned_heads": {}},
}


@dataclass(frozen=True)
class Checkpoint:
    """What `from_pretrained` was given: a whole model, or an adapter with its base model."""

    source: Source
    base: Source  # where the config and the weights are; for a whole model, `source`
    subfolder: str | None  # of `base`
    config: Settings
    adapter: Settings | None
    notes: Settings  # the adapter's adapter_base.json
    is_base_given: bool

    def source_of(self, file: str) -> Source:
        """Where to read `file`. An adapter's copy wins over its base model's."""
        return self.source if self.source.has(file) else self.base

    def set_num_slots(self, num_slots: int | None) -> None:
        """Put the caller's number of slots in the config, or else the adapter's."""
        num_slots = self.notes.get("num_slots", None) if num_slots is None else num_slots
        if num_slots is not None:
            from zeropoint.models.architectures.zeropoint import resized

            if self.config.get("model_type") != "zeropoint":
                self.config.refuse("model_type", 'num_slots is for models of type "zeropoint"')
            self.config.values |= resized(self.config, num_slots)

    def report_unused(self) -> None:
        """Name the keys and files that go unused. Call this once a model has read the config."""
        inert = inert_keys(self.config)
        report_unread(self.config, inert)
        if "custom_generate/" in self.base.files():
            notice(f"ZeroPoint doesn't run custom_generate in {self.base.name}: text may differ.")
        stray = [x for x in self.source.files() if x.startswith("adapter_model.")]
        if stray and self.adapter is None:
            notice(
                f"{stray[0]} in {self.source.name} is not applied, as it has no {ADAPTER_CONFIG}."
            )
        if then := self.notes.section("config").values:
            now = config_hashes(self.base)
            changed = {key: True for key in then | now if then.get(key) != now.get(key)}
            if keys := Settings(changed, "").unread(inert):
                notice(
                    f"The adapter in {self.source.name} was trained with other values of "
                    f"{listing(keys)} than {self.config.where} has, so results may differ."
                )
        if self.base is self.source:
            return
        if self.base.has(ADAPTER_CONFIG):
            notice(f"The base model, {self.base.name}, holds an adapter too, which is not applied.")
        beside, ours = self.source.read_json(CONFIG) or {}, self.config.values
        changed = {key: x for key, x in beside.items() if ours.get(key) not in (None, x)}
        if keys := Settings(changed, "").unread(inert):
            notice(
                f"{CONFIG} in {self.source.name} differs from the base model's in {listing(keys)}. "
                "The base model's is used, as in PEFT."
            )

    def check_base(self, fingerprint: str | None) -> bool:
        """Whether the adapter was trained on these weights. Only a given base may have others."""
        if not fingerprint or self.notes.get("fingerprint", fingerprint) == fingerprint:
            return True
        fact = (
            f"The adapter in {self.source.name} was trained on other weights than {self.base.name}"
        )
        if not self.is_base_given:
            raise ZeroPointError(
                f"{fact} now has. Restore those, or name the model to apply it to with "
                f"{checks.option('base')}."
            )
        notice(f"{fact} has. It is applied all the same.")
        return False


def find(
    address: str | PathLike[str],
    base: str | PathLike[str] | None = None,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    gguf_file: str | None = None,
    **access: Any,
) -> Checkpoint:
    """Open a repo, a folder or a GGUF file, and read its configs.

    `gguf_file` is in `base` if that is given. `access` has keywords of `open_source`.
    """
    checks.instance("base", base, str | PathLike | None, "a repo id or a folder")
    checks.instance("gguf_file", gguf_file, str | None, "the name of a file")
    where = {"revision": revision, "subfolder": subfolder, **access}
    source = _open(address, gguf_file if base is None else None, **where)
    adapter = adapters.read_config(source)
    values = source.read_json(ADAPTER_BASE) if adapter else None
    notes = Settings(values or {}, f"{ADAPTER_BASE} in {source.name}")
    if base is not None:
        if adapter is None:
            raise ZeroPointError(
                f"{checks.option('base')} is for an adapter, and {source.name} has no "
                f"{ADAPTER_CONFIG}."
            )
        whole, subfolder = _open(base, gguf_file, **access), None
    elif adapter is None or _is_folder_with_model(source):
        whole = source
    else:
        subfolder = notes.get("subfolder", None)
        whole = _open_base(adapter, subfolder, notes.get("gguf_file", None), access)
    config = _read_config(whole, is_base=adapter is not None)
    return Checkpoint(source, whole, subfolder, config, adapter, notes, base is not None)


def _open(address: str | PathLike[str], gguf_file: str | None, **where: Any) -> Source:
    """A folder or a repo; or a GGUF file, by its path, by name, or as the only model there."""
    if isinstance(address, str | PathLike) and _names_a_gguf_file(address):
        if gguf_file is not None or where.get("subfolder"):
            raise ZeroPointError(f"{address} is a file, so it has no other file or folder in it.")
        address, gguf_file = Path(address).parent, Path(address).name
    source = open_source(address, **where)
    if gguf_file is None:
        found = list(filter(is_gguf, source.files()))
        if not found or source.has(ADAPTER_CONFIG) or any(map(source.has, _WEIGHT_FILES[:2])):
            return source
        if len(found) > 1:
            raise ZeroPointError(
                f"{source.name} has several GGUF files: {listing(found, most=30)}. Name one with "
                f"{checks.option('gguf_file')}."
            )
        gguf_file = found[0]
    from zeropoint.gguf.source import GgufSource

    return GgufSource(source, gguf_file)


def _names_a_gguf_file(address: str | PathLike[str]) -> bool:
    """Ollama keeps such files under other names."""
    if (path := checked_path(address)).is_file():
        with suppress(OSError), path.open("rb") as stream:
            return is_gguf(path.name) or stream.read(4) == b"GGUF"
        return is_gguf(path.name)
    if is_gguf(path.name) and not path.is_dir():
        raise ZeroPointError(
            f"There is no file {address}. For one in a repo, give the repo and "
            f"{checks.option('gguf_file')}."
        )
    return False


def open_weights(source: Source) -> TensorReader:
    """The weights of a whole model, which are downloaded if need be."""
    if source.gguf_file is None:
        return WeightFiles(source)
    from zeropoint.gguf.source import GgufWeights

    return GgufWeights(source)


def _is_folder_with_model(source: Source) -> bool:
    """In transformers, such a folder is its adapter's base. A repo's adapter names its base."""
    return source.repo_id is None and source.has(CONFIG) and any(map(source.has, _WEIGHT_FILES))


def _open_base(
    adapter: Settings, subfolder: str | None, gguf_file: str | None, access: dict[str, Any]
) -> Source:
    address, revision = adapter.get(BASE_KEY, ""), adapter.get("revision", None)
    advice = f"Give the base model with {checks.option('base')}"
    if not address or not all(
        isinstance(x, str | None) for x in (address, revision, subfolder, gguf_file)
    ):
        adapter.refuse(BASE_KEY, f"it must be a repo id or a folder. {advice}")
    try:
        return _open(address, gguf_file, revision=revision, subfolder=subfolder, **access)
    except ZeroPointError as error:
        raise ZeroPointError(
            f"Can't open the base model, {BASE_KEY} of {adapter.where}. {error} {advice} if it "
            "is somewhere else."
        ) from error


def _read_config(source: Source, is_base: bool) -> Settings:
    if (values := source.read_json(CONFIG)) is None:
        raise ZeroPointError(
            f"{source.name} holds no checkpoint: it has no {CONFIG}. Found there: "
            f"{source.contents()}. Check the name, the revision and the subfolder."
        )
    config = Settings(values, f"{CONFIG} in {source.name}")
    if config.get(QUANTIZATION_KEY, None) and not quantized_dtype(values):
        int8 = checks.option("dtype", "int8")
        if is_base:
            raise ZeroPointError(
                f"The adapter's base model, {source.name}, was quantized by another library (it "
                f"has a quantization_config), and ZeroPoint can't read that. Give the model that "
                f"it was made from with {checks.option('base')}; {int8} saves memory."
            )
        config.refuse(
            QUANTIZATION_KEY, f"ZeroPoint quantizes by itself: load the original with {int8}"
        )
    return text_config(config)


def inert_keys(config: Settings) -> list[str]:
    """Patterns for the keys of this config.json that may go unread."""
    values = config.values
    inert = [*_INERT_KEYS, *(key for key, off in _INERT_VALUES.items() if values.get(key) == off)]
    if values.get("use_sliding_window") is False:
        inert += ["sliding_window", "max_window_layers"]
    if isinstance(kinds := values.get("layer_types"), list):
        inert += ["layer_types"] * all(kind == "full_attention" for kind in kinds)
    return inert


def report_unread(config: Settings, inert: Collection[str]) -> None:
    """Name the keys of a file that nothing has read, but for those that match an `inert` glob."""
    if keys := config.unread(inert):
        names = listing((f"{key:.60}" for key in keys), most=20)
        notice(
            f"ZeroPoint doesn't use {names} in {config.where}, so results may differ from those of "
            "the library that wrote the file."
        )


def init_empty(build: Callable[[Settings], Model], config: Settings, dtype: str | None) -> Model:
    """The model with no values in its weights. Given a `dtype`, check that they would fit."""
    try:
        with deferred_weights():
            model = build(config)
    except MemoryError:
        raise ZeroPointError(f"{config.where} describes a model too large for memory.") from None
    if dtype is not None:
        held = weights.held_dtype(dtype, weights.stored_dtype(config.values))
        weights.require_room(model, held, config.where)
    return model


def checked_dtype(dtype: str | None) -> str | None:
    """The dtype that a save was asked for."""
    names = {name: name for name in (*weights.STORED_DTYPES, "int8", "int4")}
    return None if dtype is None else checks.choice("dtype", dtype, names)


def write(
    model: Module,
    spec: CheckpointSpec,
    staging: Path,
    folder: str | PathLike[str],
    dtype: str | None = None,
    max_shard_size: str | int = "5GB",
) -> None:
    """Write into `staging` the checkpoint that is to become `folder`."""
    dtype = checked_dtype(dtype)
    facts = spec.provenance.card_facts(model)
    base_model, is_exact = facts.base_model, dtype in (None, "float32")
    is_exact = is_exact or weights.is_stored_as_held(model, str(dtype))
    if has_adapter := bool(lora.adapters(model)):
        if dtype not in (None, *weights.STORED_DTYPES):
            raise ZeroPointError(f"An adapter is saved in floats. For {dtype}, merge it first.")
        adapters.write(model, spec, staging, weights.STORED_DTYPES[dtype or "float32"])
        base = spec.provenance.address(spec.backbone)
        base_model = base.name if base.revision else None  # A folder has no revision.
    else:
        dtype = weights.saved_dtype(model, spec.config, dtype)
        tensors, config = (
            weights.stored_weights(model, spec.names, dtype),
            spec.stored_config(dtype),
        )
        write_tensors(staging, tensors, max_shard_size=max_shard_size)
        write_json(staging / CONFIG, config | {FORMAT_KEY: format_of(config, spec.files)})
    for name, values in spec.files.items():
        (staging / name).parent.mkdir(exist_ok=True)
        write_json(staging / name, values)
    for name, fixed in spec.tensors.items():
        write_tensors(staging / name, fixed)
    if spec.tokenizer is not None:
        spec.tokenizer.save(staging)
    quantized = dtype if dtype in ("int8", "int4") else None
    needs_our_base = has_adapter and (base.is_gguf or bool(quantized_dtype(spec.config)))
    card = Card(
        architecture=spec.config["model_type"],
        parameters=sum(parameter.size for parameter in model.parameters()),
        base_model=base_model,
        license=facts.license,
        adapter=has_adapter,
        training=facts.training,
        changed_since=facts.changed_since,
        evaluation=facts.evaluation if is_exact else {},
        pipeline_tag=spec.pipeline_tag,
        usage=spec.usage,
        quantized=quantized,
        fits_peers=not (quantized or needs_our_base or spec.config["model_type"] == "zeropoint"),
        labels=len(spec.config.get("id2label") or ()),
    )
    write_card(staging, card, existing=folder)
