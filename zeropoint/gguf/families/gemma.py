"""Gemma 3 and Gemma 4 in GGUF. Keys that end in "swa" are those of the layers with a window."""

from typing import Any, ClassVar

from zeropoint.base.settings import Settings
from zeropoint.gguf.families.base import Shapes, layer_names, per_layer, with_norm_offset
from zeropoint.gguf.families.llama import KV_HEADS, WINDOW, LlamaLike, attentions, head_dim
from zeropoint.gguf.rope import FACTORS, factors, rope_metadata
from zeropoint.kernels.formats import Matrix
from zeropoint.models.architectures.gemma4_text import FULL, SLIDING
from zeropoint.models.decoder import Decoder
from zeropoint.models.layers import MOST_LAYERS

_PATTERN, _CAP = "attention.sliding_window_pattern", "final_logit_softcapping"
_SHARED = "attention.shared_kv_layers"
_WINDOW_WIDTHS = (
    "attention.key_length_swa",
    "attention.value_length_swa",
    "rope.dimension_count_swa",
)


class Gemma(LlamaLike):
    """What the two share."""

    has_window = True
    usual_cap: ClassVar[float]  # for a file that has none; 0 leaves the logits as they are
    fixed: ClassVar = {"attention_bias": False}
    tensors = LlamaLike.tensors | layer_names(
        "model.layers",
        {
            "post_attention_layernorm": "post_attention_norm",
            "pre_feedforward_layernorm": "ffn_norm",
            "post_feedforward_layernorm": "post_ffw_norm",
        },
    )

    def metadata(self, config: Settings, decoder: Decoder) -> dict[str, Any]:
        slides = _slides(decoder)
        return super().metadata(config, decoder) | {
            WINDOW: config.integer("sliding_window") if any(slides) else 0,
            _PATTERN: slides,
            _CAP: decoder.logit_cap or 0.0,
        }

    def rope_metadata(self, config: Settings, decoder: Decoder) -> dict[str, Any]:
        keys: dict[str, Any] = {}
        sections = config.section("rope_parameters")
        one_of_each = dict(zip(_slides(decoder), attentions(decoder), strict=True))
        for slides, attention in one_of_each.items():
            if slides:
                own = rope_metadata(
                    attention.rope, sections.section(SLIDING), config, (), self.name
                )
                keys |= {f"{key}_swa": value for key, value in own.items()}
            else:
                is_old = config.get("rope_scaling", None)
                section = config.section("rope_scaling") if is_old else sections.section(FULL)
                keys |= rope_metadata(attention.rope, section, config, self.rope_types, self.name)
        return keys

    def config(self, metadata: Settings, shapes: Shapes) -> dict[str, Any]:
        config, window = super().config(metadata, shapes), metadata.integer(WINDOW, 0, least=0)
        if isinstance(metadata.get(_PATTERN, 6), list):
            slides = per_layer(metadata, _PATTERN)
        else:
            period, depth = (
                metadata.integer(_PATTERN, 6),
                metadata.integer("block_count", most=MOST_LAYERS),
            )
            slides = [(index + 1) % period for index in range(depth)]
        metadata.only(**{"rope.scaling.attn_factor": 1})  # It would reach the windows too.
        theta = metadata.number("rope.freq_base_swa", 10000)
        return config | {
            "sliding_window": window or config["max_position_embeddings"],
            "layer_types": [SLIDING if x and window else FULL for x in slides],
            "rope_parameters": {
                FULL: config["rope_parameters"],
                SLIDING: {"rope_type": "default", "rope_theta": theta},
            },
            _CAP: metadata.number(_CAP, self.usual_cap) or None,
        }


def _slides(decoder: Decoder) -> list[bool]:
    return [vars(layer)["kind"] == SLIDING for layer in decoder.layers]


class Gemma3(Gemma):
    name, model_types = "gemma3", ("gemma3_text",)
    rope_types, usual_cap = ("linear",), 0.0

    def metadata(self, config: Settings, decoder: Decoder) -> dict[str, Any]:
        self.require(config, query_pre_attn_scalar=_query_scalar(config))
        metadata = super().metadata(config, decoder)
        is_usual = all(x == (index % 6 < 5) for index, x in enumerate(metadata[_PATTERN]))
        return metadata | {_PATTERN: None} if is_usual else metadata

    def config(self, metadata: Settings, shapes: Shapes) -> dict[str, Any]:
        config = super().config(metadata, shapes)
        metadata.only(**dict.fromkeys(_WINDOW_WIDTHS, config["head_dim"]))
        return config | {"query_pre_attn_scalar": _query_scalar(Settings(config, metadata.where))}

    def arranged(self, name: str, values: Matrix, config: Settings, for_file: bool) -> Matrix:
        return with_norm_offset(values, for_file) if name.endswith("norm.weight") else values


def _query_scalar(config: Settings) -> int:
    """A file has no key for it. llama.cpp knows the 27B model, which differs, by its depth."""
    if config.integer("num_hidden_layers") == 62:
        return config.integer("hidden_size") // config.integer("num_attention_heads")
    return head_dim(config)


class Gemma4(Gemma):
    name, model_types = "gemma4", ("gemma4_text",)
    rope_types, usual_cap = ("factors",), 30.0
    tensors = (
        Gemma.tensors
        | {
            "model.embed_tokens_per_layer": "per_layer_token_embd",
            "model.per_layer_model_projection": "per_layer_model_proj",
            "model.per_layer_projection_norm": "per_layer_proj_norm",
        }
        | layer_names(
            "model.layers",
            {
                "per_layer_input_gate": "inp_gate",
                "per_layer_projection": "proj",
                "post_per_layer_input_norm": "post_norm",
                "layer_scalar": "layer_output_scale.weight",
            },
        )
    )

    def metadata(self, config: Settings, decoder: Decoder) -> dict[str, Any]:
        if input_width := config.integer("hidden_size_per_layer_input", 0, least=0):
            self.require(config, vocab_size_per_layer_input=config.integer("vocab_size"))
        slides, layers = _slides(decoder), attentions(decoder)
        if not any(slides):
            self.refuse(config, "layer_types")
        shared = config.integer("num_kv_shared_layers", 0, least=0)
        first = len(slides) - shared
        # llama.cpp has full attention reuse the last layer with keys, and windows the one before.
        if shared and slides[first - 2 : first] != [True, False]:
            self.refuse(config, "num_kv_shared_layers")
        width, window_width = layers[-1].head_dim, layers[slides.index(True)].head_dim
        hidden, is_wide = config.integer("intermediate_size"), config.flag("use_double_wide_mlp")
        widths = [hidden] * first + [hidden * (1 + is_wide)] * shared
        return super().metadata(config, decoder) | {
            KV_HEADS: _one_or_each([x.mixer.kv_heads for x in layers]),
            "feed_forward_length": _one_or_each(widths),
            **{f"attention.{x}_length": width for x in ("key", "value")},
            **dict.fromkeys(_WINDOW_WIDTHS, window_width),
            _SHARED: shared,
            "embedding_length_per_layer_input": input_width,
            FACTORS: factors(layers[-1].rope),
        }

    def config(self, metadata: Settings, shapes: Shapes) -> dict[str, Any]:
        config = super().config(metadata, shapes)
        kinds, widths = config["layer_types"], per_layer(metadata, "feed_forward_length")
        if kinds[-1] != FULL:
            metadata.refuse(_PATTERN, "the last layer must have full attention")
        heads = per_layer(metadata, KV_HEADS, config["num_attention_heads"])
        if len(set(zip(kinds, heads, strict=True))) > len(set(kinds)):
            metadata.refuse(KV_HEADS, "layers of one type must have heads of one shape")
        width = metadata.integer(_WINDOW_WIDTHS[0])
        metadata.only(**dict.fromkeys(_WINDOW_WIDTHS, width))
        full = [index for index, kind in enumerate(kinds) if kind == FULL]
        own = {"head_dim": config["head_dim"], "num_key_value_heads": heads[-1]}
        return config | {
            "head_dim": width,
            "num_key_value_heads": heads[kinds.index(max(kinds))],  # a window's, if there is one
            "per_layer_config": {str(index): own for index in full},
            "attention_k_eq_v": f"blk.{full[0]}.attn_v.weight" not in shapes,
            "intermediate_size": widths[0],
            "use_double_wide_mlp": widths[-1] != widths[0],
            "num_kv_shared_layers": metadata.get(_SHARED, 0),
            "hidden_size_per_layer_input": metadata.get("embedding_length_per_layer_input"),
            "vocab_size_per_layer_input": config["vocab_size"],
        }


def _one_or_each(values: list[int]) -> int | list[int]:
    """The inverse of `per_layer`."""
    return values if len(set(values)) > 1 else values[0]
