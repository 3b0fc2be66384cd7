"""Have llama.cpp's own converter write the tiny models of tests/references as GGUF.

    python scripts/record_gguf_references.py LLAMA_CPP_CHECKOUT

It needs PyTorch and transformers. The tests read these records, and so need no llama.cpp.
"""

import json
import sys
from pathlib import Path

TESTS = Path(__file__).parents[1] / "tests"
NAMES = ["llama", "llama3-rope", "linear-rope", "qwen2", "qwen3", "gpt2"]
FILE_TYPES = {"float32": "ALL_F32", "float16": "MOSTLY_F16", "bfloat16": "MOSTLY_BF16"}


def record(name: str) -> None:
    import conversion
    import gguf

    folder = TESTS / "references" / name
    config = json.loads((folder / "config.json").read_bytes())
    file_type = gguf.LlamaFileType[FILE_TYPES[config["dtype"]]]
    converter = conversion.get_model_class(config["architectures"][0])(
        folder, file_type, TESTS / "gguf/references" / f"{name}.gguf", model_name="tiny"
    )
    converter.hparams.setdefault("n_ctx", config.get("n_positions"))  # GPT-2's older key
    converter.set_vocab = converter._set_vocab_none  # These models have no tokenizer.
    converter.write()


if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    for model_name in sys.argv[2:] or NAMES:
        record(model_name)
