"""Qwen3.5 in GGUF, which describes a gated delta net with the keys of a state-space model."""

from typing import Any

import numpy as np

from zeropoint.base.errors import ZeroPointError
from zeropoint.base.settings import Settings
from zeropoint.gguf.families.base import (
    Shapes,
    Tensors,
    layer_names,
    per_layer,
    reordered,
    with_norm_offset,
)
from zeropoint.gguf.families.llama import LlamaLike, attends
from zeropoint.kernels.formats import Matrix, QuantizedMatrix
from zeropoint.models.decoder import Decoder
from zeropoint.models.layers import MOST_LAYERS

_RECURRENT, _DRAFT_LAYERS = "attention.recurrent_layers", "nextn_predict_layers"
_DELTA_NET = {
    "in_proj_qkv": "attn_qkv",
    "in_proj_z": "attn_gate",
    "in_proj_b": "ssm_beta",
    "in_proj_a": "ssm_alpha",
    "conv1d": "ssm_conv1d",
    "A_log": "ssm_a",
    "dt_bias": "ssm_dt.bias",
    "norm": "ssm_norm",
    "out_proj": "ssm_out",
}


class Qwen35(LlamaLike):
    name, model_types = "qwen35", ("qwen3_5_text",)
    has_partial_rope, convolutions = True, (".conv1d.weight",)
    # llama.cpp also uses this epsilon where the delta net normalises q and k, which is always 1e-6.
    fixed = LlamaLike.fixed | {"rms_norm_eps": 1e-6}
    sizes = LlamaLike.sizes | {
        "linear_conv_kernel_dim": "ssm.conv_kernel",
        "linear_key_head_dim": "ssm.state_size",
        "linear_num_key_heads": "ssm.group_count",
        "linear_num_value_heads": "ssm.time_step_rank",
    }
    tensors = LlamaLike.tensors | layer_names(
        "model.layers",
        {"post_attention_layernorm": "post_attention_norm"}
        | {f"linear_attn.{ours}": theirs for ours, theirs in _DELTA_NET.items()},
    )

    def metadata(self, config: Settings, decoder: Decoder) -> dict[str, Any]:
        size = config.integer("linear_key_head_dim")
        self.require(config, linear_value_head_dim=size)
        metadata, attending = super().metadata(config, decoder), attends(decoder)
        pairs = metadata["rope.dimension_count"] // 2
        return metadata | {
            "ssm.inner_size": size * config.integer("linear_num_value_heads"),
            "full_attention_interval": attending.index(True) + 1,
            _RECURRENT: [not x for x in attending],
            # Pairs go to an image's three axes in turn. One left to the fourth would stand still.
            "rope.dimension_sections": [len(range(axis, pairs, 3)) for axis in range(3)] + [0],
        }

    def config(self, metadata: Settings, shapes: Shapes) -> dict[str, Any]:
        metadata.ignore("rope.dimension_sections")
        depth, interval = _depth(metadata), metadata.integer("full_attention_interval", 4)
        usual = [(n + 1) % interval > 0 for n in range(metadata.integer("block_count"))]
        recurrent = per_layer(metadata, _RECURRENT, usual)[:depth]
        inner, heads = metadata.integer("ssm.inner_size"), metadata.integer("ssm.time_step_rank")
        return super().config(metadata, shapes) | {
            "num_hidden_layers": depth,
            "layer_types": ["linear_attention" if x else "full_attention" for x in recurrent],
            "linear_value_head_dim": inner // heads,
        }

    def unpacked(self, tensors: Tensors, metadata: Settings) -> Tensors:
        """A file may join projections of one input, and end in layers that only draft tokens."""
        drafts = range(_depth(metadata), metadata.integer("block_count"))
        unused = tuple(f"blk.{index}." for index in drafts)
        joined = {  # the parts, and the rows of the second
            "attn_qkv_gate": ("attn_qkv", "attn_gate", metadata.integer("ssm.inner_size")),
            "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", metadata.integer("ssm.time_step_rank")),
        }
        found = {name: x for name, x in tensors.items() if not name.startswith(unused)}
        for whole, (first, second, rows) in joined.items():
            for name in [name for name in found if name.endswith(f".{whole}.weight")]:
                tensor = found.pop(name)
                parts = tensor.split(max(tensor.shape[0] - rows, 0))
                found[name.replace(whole, first)], found[name.replace(whole, second)] = parts
        return found

    def arranged(self, name: str, values: Matrix, config: Settings, for_file: bool) -> Matrix:
        """A file deals the value heads to the key heads in turn, where we keep them in groups."""
        if ".linear_attn." not in name:
            return with_norm_offset(values, for_file) if name.endswith("norm.weight") else values
        if name.endswith(".A_log"):
            values = np.asarray(values, np.float32)
            with np.errstate(all="ignore"):  # A rate of zero is a log of minus infinity.
                values = -np.exp(values) if for_file else np.log(-values)
        groups, heads = (config.integer(f"linear_num_{x}_heads") for x in ("key", "value"))
        if groups in (1, heads) or name.endswith(".norm.weight"):
            return values
        size = 1 if values.shape[0] == heads else config.integer("linear_value_head_dim")
        if name.endswith(".out_proj.weight"):
            return _with_columns(values, _dealt(groups, heads, values.shape[1] // heads), for_file)
        before = len(values) - heads * size  # the rows of q and k
        order = np.r_[:before, before + _dealt(groups, heads, size)]
        return reordered(values, order, for_file)


def _depth(metadata: Settings) -> int:
    count = metadata.integer("block_count", most=MOST_LAYERS)
    return count - metadata.integer(_DRAFT_LAYERS, 0, least=0, most=count - 1)


def _dealt(groups: int, heads: int, size: int) -> np.ndarray:
    """The channels of each group's first head, then those of each one's second, and so on."""
    return np.arange(heads * size).reshape(groups, -1, size).swapaxes(0, 1).ravel()


def _with_columns(values: Matrix, order: np.ndarray, for_file: bool) -> Matrix:
    """`reordered` for columns. A quantized matrix keeps its codes if its blocks move whole."""
    order = order if for_file else np.argsort(order)
    if isinstance(values, QuantizedMatrix):
        blocks = order // values.block
        if (
            blocks == np.repeat(moved := blocks[:: values.block], values.block)[: len(order)]
        ).all():
            codes, scales, offsets = values.unpack()
            offsets = None if offsets is None else offsets[:, moved]
            return QuantizedMatrix.pack(
                codes.take(order, 1), scales[:, moved], offsets, values.bits
            )
        if for_file:
            raise ZeroPointError(
                f"linear_value_head_dim is no multiple of {values.block}, so llama.cpp's order of "
                "heads would break up this model's quantized blocks. Export the unquantized model."
            )
    return np.asarray(values).take(order, axis=1)
