"""How llama.cpp spells each family: its name, the keys of its config, and its tensors."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, NoReturn

import numpy as np

from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.base.notices import notice
from zeropoint.base.settings import Settings
from zeropoint.gguf.rope import rope_config, rope_metadata
from zeropoint.kernels.formats import Matrix

Shapes = Mapping[str, tuple[int, ...]]

_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")


def layer_names(prefix: str, names: Mapping[str, str]) -> dict[str, str]:
    return {f"{prefix}.N.{ours}": f"blk.N.{theirs}" for ours, theirs in names.items()}


class Family:
    """One architecture of llama.cpp. Its keys are given here without the name that begins them."""

    name: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]]  # a file is read as the first
    sizes: ClassVar[Mapping[str, str]]  # from config.json's key to GGUF's
    tensors: ClassVar[Mapping[str, str]]  # from a checkpoint's names to GGUF's; N is a layer

    def metadata(self, config: Settings) -> dict[str, Any]:
        """GGUF's keys for a model's config. An array among them is stored as a tensor."""
        return {theirs: config.get(ours) for ours, theirs in self.sizes.items()}

    def config(self, metadata: Settings, shapes: Shapes) -> dict[str, Any]:
        """The inverse of `metadata`, for a file whose tensors have these `shapes`."""
        return {
            "model_type": self.model_types[0],
            "vocab_size": shapes["token_embd.weight"][0],
            "tie_word_embeddings": "output.weight" not in shapes,
            **{ours: metadata.get(theirs) for ours, theirs in self.sizes.items()},
        }

    def arranged(self, name: str, values: Matrix, config: Settings, for_file: bool) -> Matrix:
        """The checkpoint's tensor `name` as a file has it, or back."""
        return values

    def tensor_name(self, name: str, for_file: bool) -> str:
        """What a file calls the checkpoint's tensor `name`, or back. One that it lacks is kept."""
        names = self.tensors if for_file else {b: a for a, b in self.tensors.items()}
        layer, general = _LAYER.search(name), _LAYER.sub("N", name, count=1)
        module, _, last = general.rpartition(".")
        renamed = names.get(general) or f"{names.get(module, module)}.{last}"
        return renamed.replace(".N.", f".{layer[0]}.") if layer else renamed

    def refuse(self, config: Settings, key: str) -> NoReturn:
        config.refuse(key, f"llama.cpp's {self.name} can't compute that, so it has no GGUF")

    def require(self, config: Settings, **fixed: Any) -> None:
        """Refuse other values than llama.cpp has built in."""
        for key, value in fixed.items():
            if config.get(key, value) != value:
                self.refuse(config, key)


class Gpt2(Family):
    name, model_types = "gpt2", ("gpt2",)
    sizes: ClassVar = {
        "n_positions": "context_length",
        "n_embd": "embedding_length",
        "n_layer": "block_count",
        "n_head": "attention.head_count",
    }
    tensors: ClassVar = {
        "transformer.wte": "token_embd",
        "transformer.wpe": "position_embd",
        "transformer.ln_f": "output_norm",
        "lm_head": "output",
    } | layer_names(
        "transformer.h",
        {"ln_1": "attn_norm", "attn.c_attn": "attn_qkv", "attn.c_proj": "attn_output"}
        | {"ln_2": "ffn_norm", "mlp.c_fc": "ffn_up", "mlp.c_proj": "ffn_down"},
    )

    def metadata(self, config: Settings) -> dict[str, Any]:
        self.require(config, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
        if config.get("activation_function") == "gelu":  # The others are its tanh form.
            self.refuse(config, "activation_function")
        return super().metadata(config) | {
            "feed_forward_length": config.integer("n_inner", 4 * config.integer("n_embd")),
            "attention.layer_norm_epsilon": config.number("layer_norm_epsilon"),
        }

    def config(self, metadata: Settings, shapes: Shapes) -> dict[str, Any]:
        return super().config(metadata, shapes) | {
            "n_inner": metadata.get("feed_forward_length"),
            "layer_norm_epsilon": metadata.get("attention.layer_norm_epsilon"),
        }


class LlamaLike(Family):
    """What the families with Llama's keys and names share."""

    rope_types: ClassVar[tuple[str, ...]] = ("linear", "yarn")
    has_head_dim: ClassVar = True  # whether heads together may differ from the model in width
    sizes: ClassVar = {
        "max_position_embeddings": "context_length",
        "hidden_size": "embedding_length",
        "num_hidden_layers": "block_count",
        "intermediate_size": "feed_forward_length",
        "num_attention_heads": "attention.head_count",
    }
    tensors: ClassVar = {
        "model.embed_tokens": "token_embd",
        "model.norm": "output_norm",
        "lm_head": "output",
    } | layer_names(
        "model.layers",
        {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
        | {f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"}
        | {f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"}
        | {"self_attn.o_proj": "attn_output"}
        | {f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    )
    eps_key: ClassVar = "rms_norm_eps"

    def metadata(self, config: Settings) -> dict[str, Any]:
        heads, width = config.integer("num_attention_heads"), head_dim(config)
        if not self.has_head_dim and heads * width != config.integer("hidden_size"):
            self.refuse(config, "head_dim")
        metadata = super().metadata(config) | {
            "attention.head_count_kv": config.integer("num_key_value_heads", heads),
            "attention.key_length": width,
            "attention.value_length": width,
            "attention.layer_norm_rms_epsilon": config.number(self.eps_key),
        }
        if (window := self.ignored_window(config)) and window < metadata["context_length"]:
            notice(
                f"llama.cpp's {self.name} has no sliding window, so the file's context is the "
                f"{window:,} tokens that the window spans."
            )
            metadata["context_length"] = window
        return metadata | self.rope_metadata(config)

    def config(self, metadata: Settings, shapes: Shapes) -> dict[str, Any]:
        heads = metadata.integer("attention.head_count")
        usual = metadata.integer("embedding_length") // heads
        width = metadata.integer("attention.key_length", usual)
        metadata.only(**{"attention.value_length": width})
        return super().config(metadata, shapes) | {
            "num_key_value_heads": metadata.get("attention.head_count_kv", heads),
            "head_dim": width,
            self.eps_key: metadata.get("attention.layer_norm_rms_epsilon"),
            **self.rope_config(metadata, width),
        }

    def rope_metadata(self, config: Settings) -> dict[str, Any]:
        return rope_metadata(config, head_dim(config), self.rope_types, self.name)

    def rope_config(self, metadata: Settings, width: int) -> dict[str, Any]:
        return {"rope_parameters": rope_config(metadata, width)}

    def ignored_window(self, config: Settings) -> int | None:
        """The model's sliding window, if it has one that llama.cpp would pass over."""
        has_none = config.get("layer_types", None) and "sliding_attention" not in config.get(
            "layer_types"
        )
        if has_none or not config.flag("use_sliding_window"):
            return None
        return config.values.get("sliding_window", 4096)


def head_dim(config: Settings) -> int:
    usual = config.integer("hidden_size") // config.integer("num_attention_heads")
    return config.integer("head_dim", usual or 1)


def reordered(values: Matrix, order: np.ndarray, for_file: bool) -> Matrix:
    """The rows of `values` in the `order` that a file has them in, or back."""
    return values[order if for_file else np.argsort(order)]


class Llama(LlamaLike):
    name, model_types = "llama", ("llama",)
    rope_types = ("linear", "yarn", "llama3", "longrope")

    def config(self, metadata: Settings, shapes: Shapes) -> dict[str, Any]:
        return super().config(metadata, shapes) | {
            "attention_bias": "blk.0.attn_q.bias" in shapes,
            "mlp_bias": "blk.0.ffn_up.bias" in shapes,
        }

    def arranged(self, name: str, values: Matrix, config: Settings, for_file: bool) -> Matrix:
        """Here RoPE turns neighbouring channels together, where we turn the halves of a head."""
        if ".q_proj." not in name and ".k_proj." not in name:
            return values
        halves = np.arange(len(values)).reshape(-1, 2, head_dim(config) // 2)
        return reordered(values, halves.mT.ravel(), for_file)


class Qwen2(LlamaLike):
    name, model_types = "qwen2", ("qwen2",)
    has_head_dim = False

    def metadata(self, config: Settings) -> dict[str, Any]:
        self.require(config, mlp_bias=False)
        return super().metadata(config)


class Qwen3(LlamaLike):
    name, model_types = "qwen3", ("qwen3",)

    def metadata(self, config: Settings) -> dict[str, Any]:
        self.require(config, attention_bias=False, mlp_bias=False)
        return super().metadata(config)


FAMILIES = [Llama(), Qwen2(), Qwen3(), Gpt2()]


def family_of_model(model_type: str) -> Family:
    for family in FAMILIES:
        if model_type in family.model_types:
            return family
    if model_type == "zeropoint":
        raise ZeroPointError(
            "A slot model can't be written as GGUF, as llama.cpp has no slots. Export the model "
            "that it was converted from."
        )
    known = listing((name for family in FAMILIES for name in family.model_types), most=30)
    raise ZeroPointError(f"ZeroPoint writes GGUF for {known}, and this is {model_type!r:.60}.")


def family_of_file(name: object, where: str) -> Family:
    for family in FAMILIES:
        if name == family.name:
            return family
    known = listing((family.name for family in FAMILIES), most=30)
    raise ZeroPointError(f"{where} has the architecture {name!r:.60}. ZeroPoint reads {known}.")
