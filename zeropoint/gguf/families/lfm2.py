"""LFM2 in GGUF, where a layer with no heads for keys and values is a convolution."""

from typing import Any, ClassVar

from zeropoint.base.settings import Settings
from zeropoint.gguf.families.base import Shapes, layer_names, per_layer
from zeropoint.gguf.families.llama import KV_HEADS, WINDOW, LlamaLike, attends
from zeropoint.models.architectures.lfm2 import Parts
from zeropoint.models.decoder import Decoder


class Lfm2(LlamaLike):
    name, model_types = "lfm2", ("lfm2",)
    has_head_dim, eps_key, convolutions = False, "norm_eps", (".conv.conv.weight",)
    fixed = LlamaLike.fixed | {"conv_bias": False}
    sizes: ClassVar = {
        key: x for key, x in LlamaLike.sizes.items() if key != "intermediate_size"
    } | {"conv_L_cache": "shortconv.l_cache"}
    tensors: ClassVar = {
        "model.embed_tokens": "token_embd",
        "model.embedding_norm": "token_embd_norm",
        "lm_head": "output",
    } | layer_names(
        "model.layers",
        {"operator_norm": "attn_norm", "ffn_norm": "ffn_norm", "self_attn.out_proj": "attn_output"}
        | {f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"}
        | {f"self_attn.{x}_layernorm": f"attn_{x}_norm" for x in "qk"}
        | {f"conv.{x}": f"shortconv.{x}" for x in ("in_proj", "conv", "out_proj")}
        | {f"feed_forward.w{n}": f"ffn_{x}" for n, x in enumerate(("gate", "down", "up"), 1)},
    )

    def metadata(self, config: Settings, decoder: Decoder) -> dict[str, Any]:
        if config.integer("conv_L_cache") < 2:
            self.refuse(config, "conv_L_cache")
        metadata = super().metadata(config, decoder)
        return metadata | {
            KV_HEADS: [metadata[KV_HEADS] * x for x in attends(decoder)],
            "feed_forward_length": Parts(config).hidden_width(),
        }

    def config(self, metadata: Settings, shapes: Shapes) -> dict[str, Any]:
        metadata.only(**{WINDOW: 0})
        heads = per_layer(metadata, KV_HEADS)
        return super().config(metadata, shapes) | {
            "num_key_value_heads": max(heads),
            "layer_types": ["full_attention" if x else "conv" for x in heads],
            "intermediate_size": metadata.get("feed_forward_length"),
            "block_auto_adjust_ff_dim": False,
        }
