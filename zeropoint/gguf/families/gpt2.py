"""GPT-2 in GGUF."""

from typing import Any, ClassVar

from zeropoint.base.settings import Settings
from zeropoint.gguf.families.base import Family, Shapes, layer_names
from zeropoint.models.decoder import Decoder


class Gpt2(Family):
    name, model_types = "gpt2", ("gpt2",)
    fixed: ClassVar = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}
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

    def metadata(self, config: Settings, decoder: Decoder) -> dict[str, Any]:
        if config.get("activation_function") == "gelu":  # The others are its tanh form.
            self.refuse(config, "activation_function")
        return super().metadata(config, decoder) | {
            "feed_forward_length": config.integer("n_inner", 4 * config.integer("n_embd")),
            "attention.layer_norm_epsilon": config.number("layer_norm_epsilon"),
        }

    def config(self, metadata: Settings, shapes: Shapes) -> dict[str, Any]:
        return super().config(metadata, shapes) | {
            "n_inner": metadata.get("feed_forward_length"),
            "layer_norm_epsilon": metadata.get("attention.layer_norm_epsilon"),
        }
