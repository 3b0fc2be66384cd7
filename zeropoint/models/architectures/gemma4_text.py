"""Gemma 4: Gemma 3 with an embedding for each layer, and last layers that reuse keys and values."""

import copy
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from zeropoint import functional as F
from zeropoint.autograd import Tensor
from zeropoint.base.settings import Settings
from zeropoint.functional.gates import gated
from zeropoint.models.architectures import Architecture, gemma3_text, llama
from zeropoint.models.attention import ForwardContext
from zeropoint.models.cache import LayerCache, State
from zeropoint.models.decoder import DecoderBlock
from zeropoint.models.layers import MOST_HEAD_WIDTH, GegluMlp
from zeropoint.models.rope import read_rope
from zeropoint.models.weights import WeightNames
from zeropoint.nn import Embedding, Module

DEFAULTS = {key: x for key, x in gemma3_text.DEFAULTS.items() if key != "query_pre_attn_scalar"} | {
    "hidden_size_per_layer_input": 256,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "vocab_size": 262144,
    "vocab_size_per_layer_input": 262144,
}
EXAMPLE = llama.EXAMPLE | {
    "final_logit_softcapping": 5.0,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 32,
    "sliding_window": 5,
    "tie_word_embeddings": False,
    "vocab_size_per_layer_input": 96,
}

NAMES = WeightNames(
    renames={
        "per_layer_model_proj.": "per_layer_model_projection.",
        "per_layer_gate_proj.": "per_layer_input_gate.",
        "per_layer_out_proj.": "per_layer_projection.",
    }
)
FULL, SLIDING = "full_attention", "sliding_attention"
_ROPES = {
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    SLIDING: {"rope_theta": 1e4},
}


class Parts(gemma3_text.Parts):
    norm_offset = 0.0


class Attention(Module):
    """Its keys and values are made apart, as a layer that `reuses` them is given another's."""

    def __init__(self, parts: llama.Parts, kind: str, reuses: bool) -> None:
        config, width, head_dim = parts.config, parts.width, parts.head_dim
        bias, values_are_keys = config.flag("attention_bias"), config.flag("attention_k_eq_v")
        self.q_proj = parts.linear(width, parts.heads * head_dim, bias)
        self.q_norm = parts.norm(head_dim)
        if not reuses:
            self.k_proj = parts.linear(width, parts.kv_heads * head_dim, bias)
            self.k_norm = parts.norm(head_dim)
            has_values = kind == SLIDING or not values_are_keys
            self.v_proj = (
                parts.linear(width, parts.kv_heads * head_dim, bias) if has_values else None
            )
        self.mixer = parts.softmax_attention(parts.window(kind), scale=1)
        self.o_proj = parts.linear(parts.heads * head_dim, width, bias)
        ropes = config.section("rope_parameters")
        self.rope = read_rope(config, head_dim, section=ropes.section(kind))
        self.head_dim, self._ones = head_dim, Tensor(np.ones(head_dim, np.float32))

    def keys_and_values(self, x: Tensor, context: ForwardContext) -> Tensor:
        k = self.k_proj(x).reshape(*x.shape[:2], -1, self.head_dim)
        v = k if self.v_proj is None else self.v_proj(x).reshape(k.shape)
        k, v = context.rotate(self.k_norm(k), self.rope), F.rms_norm(v, self._ones, self.k_norm.eps)
        return F.concatenate([k, v], axis=2)

    def forward(
        self, x: Tensor, kv: Tensor, context: ForwardContext, cache: State | None
    ) -> Tensor:
        q = self.q_norm(self.q_proj(x).reshape(*x.shape[:2], -1, self.head_dim))
        qkv = F.concatenate([context.rotate(q, self.rope), kv], axis=2)
        return self.o_proj(self.mixer(qkv, x, context, cache))


class Block(DecoderBlock):
    def __init__(self, parts: llama.Parts, kind: str, reuses: bool, input_width: int) -> None:
        # A window's cache is small, and moves on as it is read, so each window keeps its own.
        self.kind, self.reuses, self.shares_cache = kind, reuses, reuses and kind == FULL
        hidden = parts.hidden_width() * (1 + (parts.config.flag("use_double_wide_mlp") and reuses))
        self.input_layernorm = parts.norm()
        self.self_attn = Attention(parts, kind, reuses)
        self.post_attention_layernorm = parts.norm()
        self.pre_feedforward_layernorm = parts.norm()
        self.mlp = GegluMlp(parts.width, hidden, parts.initializer)
        self.post_feedforward_layernorm = parts.norm()
        if input_width:
            self.per_layer_gate_proj = parts.linear(parts.width, input_width)
            self.per_layer_out_proj = parts.linear(input_width, parts.width)
            self.post_per_layer_input_norm = parts.norm()
        self.layer_scalar = self.add_weight("layer_scalar", (1,), "ones")
        self.layer_scalar.requires_grad = False

    def new_cache(self, batch_size: int) -> State:
        return NoCache() if self.shares_cache else super().new_cache(batch_size)

    def forward(
        self,
        x: Tensor,
        context: ForwardContext,
        cache: State | None,
        kv: Tensor,
        own: Tensor | None,
    ) -> Tensor:
        attended = self.self_attn(self.input_layernorm(x), kv, context, cache)
        x = x + self.post_attention_layernorm(attended)
        x = x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))
        if own is not None:
            chosen = gated(self.per_layer_gate_proj(x), own, "gelu")
            x = x + self.post_per_layer_input_norm(self.per_layer_out_proj(chosen))
        return x * self.layer_scalar


class NoCache(LayerCache):
    rewinds = True


class Gemma4(gemma3_text.Gemma):
    layers: list[Block]  # type: ignore[assignment]

    def __init__(self, config: Settings) -> None:
        config.only(enable_moe_block=False)
        config.choice("use_bidirectional_attention", (None, False, "vision"), None)
        config.ignore(
            "num_experts", "top_k_experts", "moe_intermediate_size", "expert_intermediate_size"
        )
        config.values["rope_parameters"] = config.get("rope_parameters", copy.deepcopy(_ROPES))
        parts = Parts(config)
        width = self.input_width = config.integer(
            "hidden_size_per_layer_input", 0, least=0, most=MOST_HEAD_WIDTH
        )
        super().__init__(parts, _blocks(parts, width))
        if width:
            rows = config.integer("vocab_size_per_layer_input", least=config.integer("vocab_size"))
            self.embed_tokens_per_layer = Embedding(rows, parts.depth * width, parts.initializer)
            self.per_layer_model_proj = parts.linear(parts.width, parts.depth * width)
            self.per_layer_projection_norm = parts.norm(width)
            self.scales = [
                np.array([x], np.float32) for x in (math.sqrt(width), parts.width**-0.5, 0.5**0.5)
            ]
        self.unused_weights = tuple(
            f"model.layers.{index}.self_attn.{name}_"
            for index, block in enumerate(self.layers)
            for name in ("k", "v") * block.reuses
        )

    def layer_inputs(self, ids: np.ndarray, x: Tensor) -> list[Tensor] | list[None]:
        """For each layer, a blend of its own embedding of the token with a view of the main one."""
        if not (width := self.input_width):
            return [None] * len(self.layers)
        up, down, half = self.scales
        own = self.embed_tokens_per_layer(ids) * up
        view = (self.per_layer_model_proj(x) * down).reshape(*x.shape[:2], -1, width)
        blend = (own + self.per_layer_projection_norm(view).reshape(own.shape)) * half
        return [blend[:, :, at : at + width] for at in range(0, own.shape[2], width)]

    def hidden_states(
        self, ids: np.ndarray, context: ForwardContext, layers: Iterable[tuple[Callable, Any]]
    ) -> Tensor:
        x, kv, caches = self.embed(ids, context), {}, {}  # the latest of each type of layer
        inputs = self.layer_inputs(ids, x)
        for (layer, cache), block, own in zip(layers, self.layers, inputs, strict=True):
            if not block.reuses:
                kv[block.kind] = block.self_attn.keys_and_values(block.input_layernorm(x), context)
            if not block.shares_cache:
                caches[block.kind] = cache
            x = layer(x, context, caches[block.kind], kv[block.kind], own)
        return self.norm(x)


def _blocks(parts: llama.Parts, input_width: int) -> list[DecoderBlock]:
    config, depth = parts.config, parts.depth
    kinds = [
        parts.layer_type(index, SLIDING if (index + 1) % 6 else FULL) for index in range(depth)
    ]
    kinds[-1] = FULL  # whatever the config says, as in transformers
    first = depth - config.integer("num_kv_shared_layers", 0, least=0, most=depth)
    if set(kinds[:first]) != set(kinds):
        config.refuse("num_kv_shared_layers", "the layers before those must be of every type")
    sizes: dict[str, tuple[int, int]] = {}
    blocks: list[DecoderBlock] = []
    for index, kind in enumerate(kinds):
        own = _parts_of_layer(parts, index, kind)
        if sizes.setdefault(kind, (own.kv_heads, own.head_dim)) != (own.kv_heads, own.head_dim):
            config.refuse("per_layer_config", "layers of one type must have heads of one shape")
        blocks.append(Block(own, kind, index >= first, input_width))
    return blocks


def _parts_of_layer(parts: llama.Parts, index: int, kind: str) -> llama.Parts:
    """Full attention has other heads: by `per_layer_config`, or by the older keys with "global"."""
    config, kv_heads, head_dim = parts.config, parts.kv_heads, parts.head_dim
    if "per_layer_config" in config.values:
        config.ignore("global_head_dim", "num_global_key_value_heads")
        table = config.section("per_layer_config")
        for key in table.values:
            if str(key).lstrip("0") == str(index).lstrip("0"):
                kv_heads = table.section(key).integer("num_key_value_heads", kv_heads)
                head_dim = table.section(key).integer("head_dim", head_dim, most=MOST_HEAD_WIDTH)
    elif kind == FULL:
        fewer = config.integer("num_global_key_value_heads", kv_heads)
        kv_heads = fewer if config.flag("attention_k_eq_v") else kv_heads
        head_dim = config.integer("global_head_dim", 512, most=MOST_HEAD_WIDTH)
    (own := copy.copy(parts)).set_heads(kv_heads, head_dim)
    return own


ARCHITECTURE = Architecture("Gemma4ForCausalLM", DEFAULTS, Gemma4, EXAMPLE, NAMES)
