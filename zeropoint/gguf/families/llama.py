"""Llama in GGUF, with the families that differ from it in little."""

from typing import Any, ClassVar

import numpy as np

from zeropoint.base.notices import notice
from zeropoint.base.settings import Settings
from zeropoint.gguf.families.base import Family, Shapes, layer_names, per_layer, reordered
from zeropoint.gguf.rope import FIRST_LENGTH, rope_config, rope_metadata, share_of
from zeropoint.kernels.formats import Matrix
from zeropoint.models.decoder import Decoder
from zeropoint.models.rope import rope_section

KV_HEADS, WINDOW = "attention.head_count_kv", "attention.sliding_window"
_ROPE_PATTERN = "attention.rope_pattern"


class LlamaLike(Family):
    """What the families with Llama's keys and names share."""

    rope_types: ClassVar[tuple[str, ...]] = ("linear", "yarn")  # as `rope_metadata` takes them
    has_partial_rope: ClassVar[bool] = False
    has_head_dim: ClassVar[bool] = True  # whether heads together may differ from the model in width
    has_window: ClassVar[bool] = False
    eps_key: ClassVar[str] = "rms_norm_eps"
    fixed: ClassVar[dict[str, Any]] = {"attention_bias": False, "mlp_bias": False}
    sizes: ClassVar[dict[str, str]] = {
        "max_position_embeddings": "context_length",
        "hidden_size": "embedding_length",
        "num_hidden_layers": "block_count",
        "intermediate_size": "feed_forward_length",
        "num_attention_heads": "attention.head_count",
    }
    tensors: ClassVar[dict[str, str]] = {
        "model.embed_tokens": "token_embd",
        "model.norm": "output_norm",
        "lm_head": "output",
    } | layer_names(
        "model.layers",
        {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
        | {f"self_attn.{x}_proj": f"attn_{x}" for x in ("q", "k", "v", "qkv")}
        | {f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"}
        | {"self_attn.o_proj": "attn_output"}
        | {f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    )

    def metadata(self, config: Settings, decoder: Decoder) -> dict[str, Any]:
        heads, width = config.integer("num_attention_heads"), head_dim(config)
        if not self.has_head_dim and heads * width != config.integer("hidden_size"):
            self.refuse(config, "head_dim")
        if self.convolutions and len(set(attends(decoder))) < 2:
            reason = f"llama.cpp's {self.name} needs layers both with attention and without"
            config.refuse("layer_types", reason)
        metadata = super().metadata(config, decoder) | {
            KV_HEADS: config.integer("num_key_value_heads", heads),
            "attention.key_length": width,
            "attention.value_length": width,
            "attention.layer_norm_rms_epsilon": config.number(self.eps_key),
            **self.rope_metadata(config, decoder),
        }
        if not self.has_window and (window := window_of(decoder)):
            notice(
                f"llama.cpp's {self.name} has no sliding window, so the file's context is the "
                f"{window:,} tokens that the window spans."
            )
            metadata["context_length"] = window
        return metadata

    def config(self, metadata: Settings, shapes: Shapes) -> dict[str, Any]:
        heads = metadata.integer("attention.head_count")
        usual = metadata.integer("embedding_length") // heads
        width = metadata.integer("attention.key_length", usual)
        metadata.only(**{"attention.value_length": width})
        rope = rope_config(metadata)
        if self.has_partial_rope:
            channels = metadata.integer("rope.dimension_count", width, most=width)
            rope.setdefault("partial_rotary_factor", share_of(channels, width))
        else:
            metadata.only(**{"rope.dimension_count": width})
        return super().config(metadata, shapes) | {
            "num_key_value_heads": metadata.get(KV_HEADS, heads),
            "head_dim": width,
            self.eps_key: metadata.get("attention.layer_norm_rms_epsilon"),
            "rope_parameters": rope,
        }

    def rope_metadata(self, config: Settings, decoder: Decoder) -> dict[str, Any]:
        rope = attentions(decoder)[0].rope
        return rope_metadata(rope, rope_section(config), config, self.rope_types, self.name)


def head_dim(config: Settings) -> int:
    usual = config.integer("hidden_size") // config.integer("num_attention_heads")
    return config.integer("head_dim", usual or 1)


def attends(decoder: Decoder) -> list[bool]:
    """Whether each layer has attention."""
    return [hasattr(layer, "self_attn") for layer in decoder.layers]


def attentions(decoder: Decoder) -> list[Any]:
    return [layer.self_attn for layer in decoder.layers if hasattr(layer, "self_attn")]


def window_of(decoder: Decoder) -> int:
    """The sliding window of the layers that have one, or 0."""
    return max(attention.mixer.window or 0 for attention in attentions(decoder))


class Llama(LlamaLike):
    name = "llama"
    model_types: ClassVar[tuple[str, ...]] = ("llama", "mistral")
    rope_types: ClassVar[tuple[str, ...]] = ("linear", "yarn", "longrope", "factors")
    fixed: ClassVar[dict[str, Any]] = {}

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


class SmolLm3(Llama):
    name, model_types = "smollm3", ("smollm3",)
    rope_types, fixed = LlamaLike.rope_types, LlamaLike.fixed

    def metadata(self, config: Settings, decoder: Decoder) -> dict[str, Any]:
        turns = [attention.rope is not None for attention in attentions(decoder)]
        if turns != [index % 4 < 3 for index in range(len(turns))]:
            is_listed = config.get("no_rope_layers", None)
            self.refuse(config, "no_rope_layers" if is_listed else "no_rope_layer_interval")
        return super().metadata(config, decoder) | {_ROPE_PATTERN: turns}

    def config(self, metadata: Settings, shapes: Shapes) -> dict[str, Any]:
        config = super().config(metadata, shapes)
        if metadata.get(_ROPE_PATTERN, None) is not None:
            config["no_rope_layers"] = list(map(int, per_layer(metadata, _ROPE_PATTERN)))
        return config


class Qwen2(LlamaLike):
    name, model_types = "qwen2", ("qwen2",)
    has_head_dim = False
    fixed: ClassVar = {"mlp_bias": False}


class Qwen3(LlamaLike):
    name, model_types = "qwen3", ("qwen3",)


class Phi3(LlamaLike):
    name, model_types = "phi3", ("phi3",)
    rope_types, has_partial_rope, has_head_dim = ("longrope",), True, False
    tensors = LlamaLike.tensors | layer_names("model.layers", {"mlp.gate_up_proj": "ffn_up"})

    def metadata(self, config: Settings, decoder: Decoder) -> dict[str, Any]:
        length = config.integer(
            "original_max_position_embeddings", config.get("max_position_embeddings")
        )
        return super().metadata(config, decoder) | {
            FIRST_LENGTH: length,
            WINDOW: window_of(decoder),
        }

    def config(self, metadata: Settings, shapes: Shapes) -> dict[str, Any]:
        length = metadata.get(FIRST_LENGTH, metadata.get("context_length"))
        return super().config(metadata, shapes) | {
            "original_max_position_embeddings": length,
            "sliding_window": metadata.get(WINDOW, 0) or None,
        }
