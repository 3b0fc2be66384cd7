"""DistilBERT (Sanh et al., 2019): BERT without segments, under other names."""

from zeropoint import functional as F
from zeropoint.base.settings import Settings
from zeropoint.models.encoders import bert
from zeropoint.models.encoders.heads import Pooler
from zeropoint.nn import Dropout, Module

_DEFAULTS = {
    "vocab_size": 30522,
    "dim": 768,
    "n_layers": 6,
    "n_heads": 12,
    "hidden_dim": 3072,
    "activation": "gelu",
    "dropout": 0.1,
    "attention_dropout": 0.1,
    "seq_classif_dropout": 0.2,
    "max_position_embeddings": 512,
    "initializer_range": 0.02,
}
_KEYS = {
    "hidden_size": "dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "intermediate_size": "hidden_dim",
    "hidden_act": "activation",
    "hidden_dropout_prob": "dropout",
    "attention_probs_dropout_prob": "attention_dropout",
    "classifier_dropout": "seq_classif_dropout",
    "layer_norm_eps": "",  # It is fixed.
}
_RENAMES = bert.RENAMES | {
    "layers.": "transformer.layer.",
    "q_proj.": "attention.q_lin.",
    "k_proj.": "attention.k_lin.",
    "v_proj.": "attention.v_lin.",
    "o_proj.": "attention.out_lin.",
    "attention_norm.": "sa_layer_norm.",
    "mlp.up_proj.": "ffn.lin1.",
    "mlp.down_proj.": "ffn.lin2.",
    "mlp_norm.": "output_layer_norm.",
}
_CARRIED = {
    "pooler.dense_proj": "pre_classifier",
    "word_head.transform.dense_proj": "vocab_transform",
    "word_head.transform.transform_norm": "vocab_layer_norm",
}
_HEADS = _CARRIED | {
    "word_head.decoder": "vocab_projector",
    "word_head.bias": "vocab_projector.bias",
}


class DistilBertEncoder(bert.BertEncoder):
    CLASS, PREFIX, OWNS_POOLER = "DistilBert", "distilbert.", False
    DEFAULTS, KEYS, RENAMES, HEADS, CARRIED = _DEFAULTS, _KEYS, _RENAMES, _HEADS, _CARRIED

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        config.flag("sinusoidal_pos_embds")  # Such a table is among the weights, like any other.
        for layer in self.layers:
            layer.attention_output_dropout = Dropout(0)

    def new_pooler(self, transform: Module | None = None) -> Module:
        return Pooler(self.parts, F.relu)
