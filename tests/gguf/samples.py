"""Tiny models that can be exported, and ways to change a GGUF file."""

from pathlib import Path

import gguf
import numpy as np
import tokenizers
from click.testing import CliRunner
from tokenizers import models, pre_tokenizers

from tests.text import small_tokenizers
from tests.tiny import tiny_model
from zeropoint.cli.commands import zeropoint
from zeropoint.text.tokenizer import Tokenizer

REFERENCES = Path(__file__).with_name("references")
HELLO = [{"role": "user", "content": "Hi there"}]


def exportable(model_type="llama", tokenizer=None, **config):
    model = tiny_model(model_type, **{"vocab_size": 384, "head_dim": None} | config)
    model.tokenizer = tokenizer or small_tokenizers.chatty()
    return model


def command(*words, succeeds=True):
    result = CliRunner().invoke(zeropoint, list(map(str, words)), catch_exceptions=False)
    assert (result.exit_code == 0) == succeeds, result.output
    return result.output


def contents(path):
    """The metadata, and each tensor's type and values, as the `gguf` package alone reads them."""
    reader = gguf.GGUFReader(path)
    metadata = {key: x.contents() for key, x in reader.fields.items() if key[:5] != "GGUF."}
    tensors = {
        x.name: (x.tensor_type.name, np.array(gguf.dequantize(x.data, x.tensor_type)))
        for x in reader.tensors
    }
    return metadata, tensors


def rewrite(path, keys=(), tensors=()):
    """Change keys, and tensors to (type, bytes). None takes either out."""
    reader = gguf.GGUFReader(path)
    metadata = contents(path)[0] | dict(keys)
    stored = {x.name: (x.tensor_type.name, np.array(x.data)) for x in reader.tensors}
    del reader
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"))
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (stored | dict(tensors)).items():
        if tensor is not None:
            writer.add_tensor(name, tensor[1], raw_dtype=gguf.GGMLQuantizationType[tensor[0]])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def random_blocks(kind, rows, width, seed=0):
    """Bytes of this type in which every pair is a small float16, so that any scale is one."""
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    data = np.random.default_rng(seed).integers(0, 256, (rows, width // weights, size), np.uint8)
    halves = {"Q2_K": [80, 82], "Q3_K": [108], "Q6_K": [208]}.get(kind, [0, 2])
    data[..., np.add(halves, 1)] &= 0b1000_0111
    return data.reshape(rows, -1)


def with_any_tokenizer(model):
    """A file must have one, and these models have too few embeddings for a real one."""
    backend = tokenizers.Tokenizer(models.BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.tokenizer = Tokenizer(backend, {"eos_token": "</s>"})
    return model
