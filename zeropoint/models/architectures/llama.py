"""Llama, and so SmolLM2 and TinyLlama: RMSNorm, RoPE, grouped queries and a gated MLP."""

from collections.abc import Callable, Sequence
from typing import Any

from zeropoint.autograd import Tensor
from zeropoint.base.errors import listing
from zeropoint.base.settings import Settings
from zeropoint.models.architectures import Architecture
from zeropoint.models.attention import Attention, ForwardContext, Mixer, SoftmaxAttention
from zeropoint.models.cache import State
from zeropoint.models.decoder import Decoder, DecoderBlock
from zeropoint.models.layers import MOST_HEAD_WIDTH, MOST_LAYERS, MOST_WIDTH, GatedMlp, RMSNorm
from zeropoint.models.rope import Rope, read_rope
from zeropoint.nn import Embedding
from zeropoint.nn.initializers import normal
from zeropoint.nn.linear import Linear

DEFAULTS = {
    "attention_dropout": 0.0,
    "hidden_act": "silu",
    "initializer_range": 0.02,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
EXAMPLE = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
ATTENTION_TYPES = ("full_attention", "sliding_attention")


class Block(DecoderBlock):
    def __init__(self, parts: "Parts", index: int) -> None:
        self.input_layernorm = parts.norm()
        self.self_attn = parts.attention(parts.softmax_attention())
        self.post_attention_layernorm = parts.norm()
        self.mlp = parts.mlp()

    def forward(self, x: Tensor, context: ForwardContext, cache: State | None) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), context, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Parts:
    """Makes layers of the sizes in a config with Llama's keys. Its relatives use this too."""

    activation_key = "hidden_act"
    activations: tuple[str, ...] = ("silu", "swish")
    eps_key, norm_offset = "rms_norm_eps", 0.0

    def __init__(self, config: Settings) -> None:
        config.choice(self.activation_key, self.activations, self.activations[0])
        self.config, self.initializer = config, normal(config.number("initializer_range"))
        self.eps = config.number(self.eps_key, below=1)
        self.depth = config.integer("num_hidden_layers", most=MOST_LAYERS)
        self.width = config.integer("hidden_size", most=MOST_WIDTH)
        self.heads = heads = config.integer("num_attention_heads", most=MOST_WIDTH)
        self.set_heads(
            config.integer("num_key_value_heads", heads),
            config.integer("head_dim", self.width // heads or 1, most=MOST_HEAD_WIDTH),
        )

    def set_heads(self, kv_heads: int, head_dim: int) -> None:
        config, heads = self.config, self.heads
        if heads * head_dim > MOST_WIDTH:
            config.refuse("num_attention_heads", f"together they may be at most {MOST_WIDTH} wide")
        if heads % kv_heads:
            config.refuse("num_key_value_heads", f"it must divide num_attention_heads, {heads}")
        if head_dim % 2:
            config.refuse("num_attention_heads", f"RoPE needs heads of even size, not {head_dim}")
        self.kv_heads, self.head_dim = kv_heads, head_dim

    def layer_type(self, index: int, usual: str, kinds: Sequence[str] = ATTENTION_TYPES) -> str:
        """What `layer_types` says of the layer `index`, or without that key, `usual`."""
        return str(for_layer(self.config, "layer_types", index, kinds, usual))

    def window(self, layer_type: str) -> int | None:
        return self.config.integer("sliding_window") if layer_type == "sliding_attention" else None

    def hidden_width(self) -> int:
        return self.config.integer("intermediate_size", most=MOST_WIDTH)

    def embedding(self) -> Embedding:
        return Embedding(self.config.integer("vocab_size"), self.width, self.initializer)

    def linear(self, inputs: int, outputs: int, bias: bool = False) -> Linear:
        return Linear(inputs, outputs, bias, self.initializer)

    def norm(self, width: int | None = None) -> RMSNorm:
        return RMSNorm(width or self.width, self.eps, self.norm_offset)

    def mlp(self) -> GatedMlp:
        bias = self.config.flag("mlp_bias")
        return GatedMlp(self.width, self.hidden_width(), bias, self.initializer)

    def softmax_attention(
        self, window: int | None = None, scale: float | None = None
    ) -> SoftmaxAttention:
        dropout = self.config.number("attention_dropout", below=1)
        if window is not None and window >= self.config.integer("max_position_embeddings"):
            window = None  # It would never slide.
        return SoftmaxAttention(self.kv_heads, self.head_dim, dropout, scale, window)

    def attention(
        self,
        mixer: Mixer,
        *,
        biases: tuple[bool, bool] | None = None,
        head_norms: bool = False,
        rope: Rope | bool = True,
    ) -> Attention:
        """`biases` says whether q, k and v have one, and whether the output has.

        `rope` is by default the config's.
        """
        width, head_dim = self.width, self.head_dim
        qkv_bias, output_bias = biases or (self.config.flag("attention_bias"),) * 2
        heads = {"q_proj": self.heads, "k_proj": self.kv_heads, "v_proj": self.kv_heads}
        return Attention(
            {name: self.linear(width, n * head_dim, qkv_bias) for name, n in heads.items()},
            mixer,
            self.linear(self.heads * head_dim, width, output_bias),
            head_dim,
            read_rope(self.config, head_dim) if rope is True else rope or None,
            (self.norm(head_dim), self.norm(head_dim)) if head_norms else None,
        )


def for_layer(config: Settings, key: str, index: int, allowed: Sequence[Any], usual: Any) -> Any:
    """The layer's item in the list under `key`, or without that key, `usual`."""
    if (items := config.get(key, None)) is None:
        return usual
    if not isinstance(items, list) or index >= len(items) or items[index] not in allowed:
        config.refuse(key, f"it must give each layer one of {listing(allowed)}")
    return items[index]


def build(
    config: Settings,
    block: Callable[[Parts, int], DecoderBlock] = Block,
    parts_type: type[Parts] = Parts,
) -> Decoder:
    """An embedding, a `block` for each layer, and a last norm."""
    parts = parts_type(config)
    return Decoder(
        parts.embedding(),
        [block(parts, index) for index in range(parts.depth)],
        parts.norm(),
        config.integer("max_position_embeddings"),
    )


ARCHITECTURE = Architecture("LlamaForCausalLM", DEFAULTS, build, EXAMPLE)
