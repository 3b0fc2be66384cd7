"""Record what llama.cpp makes of tiny models: its converter's files, and its logits for them.

    python scripts/record_gguf_references.py LLAMA_CPP_CHECKOUT [NAME...]

It needs PyTorch, transformers and llama-cpp-python. The tests read these records, and so need no
llama.cpp. For each config of tests/gguf/configs.py, it also runs our own export in llama.cpp.
"""

import copy
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]
REFERENCES = ROOT / "tests/gguf/references"
CHECKPOINTS = ["llama", "llama3-rope", "linear-rope", "qwen2", "qwen3", "gpt2"]  # of the tests
FILE_TYPES = {"float32": "ALL_F32", "float16": "MOSTLY_F16", "bfloat16": "MOSTLY_BF16"}


def convert(folder: Path, out: Path) -> None:
    import conversion
    import gguf

    config = json.loads((folder / "config.json").read_bytes())
    file_type = gguf.LlamaFileType[FILE_TYPES[config["dtype"]]]
    kind = conversion.get_model_class(config["architectures"][0])
    kind.no_mtp = True  # These models have no layer that drafts tokens,
    converter = kind(folder, file_type, out, model_name="tiny")
    converter.hparams.setdefault("n_ctx", config.get("n_positions"))  # GPT-2's older key

    def set_vocab() -> None:  # and no tokenizer.
        converter._set_vocab_none()
        converter.gguf_writer.add_vocab_size(config["vocab_size"])

    converter.set_vocab = set_vocab
    converter.write()


def llama_cpp_logits(path: Path, ids: np.ndarray) -> np.ndarray:
    """With keys and values in float32, and a context of 256 tokens."""
    import llama_cpp as lib

    model = lib.llama_model_load_from_file(bytes(path), lib.llama_model_default_params())
    options = lib.llama_context_default_params()
    options.n_ctx, options.n_threads, options.n_threads_batch = 256, 1, 1
    options.type_k = options.type_v = lib.GGML_TYPE_F32
    options.flash_attn_type = lib.LLAMA_FLASH_ATTN_TYPE_DISABLED
    context, batch = lib.llama_init_from_model(model, options), lib.llama_batch_init(len(ids), 0, 1)
    batch.n_tokens = len(ids)
    for at, token in enumerate(ids.tolist()):
        batch.token[at], batch.pos[at], batch.logits[at] = token, at, True
        batch.n_seq_id[at], batch.seq_id[at][0] = 1, 0
    if lib.llama_decode(context, batch):
        raise RuntimeError(f"llama.cpp could not run {path}.")
    size = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(model))
    logits = np.ctypeslib.as_array(lib.llama_get_logits(context), (len(ids), size)).copy()
    lib.llama_batch_free(batch)
    lib.llama_free(context)
    lib.llama_model_free(model)
    return logits


def record(name: str, folder: Path) -> None:
    import torch
    import transformers
    from record_references import shake
    from safetensors.numpy import save_file

    from tests.gguf.configs import CONFIGS
    from tests.gguf.samples import with_any_tokenizer
    from zeropoint import ZeroPoint
    from zeropoint.api.export import export

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**copy.deepcopy(CONFIGS[name]))
    shake(peer := transformers.AutoModelForCausalLM.from_config(config), 0.2)
    for key, values in peer.state_dict().items():
        if key.endswith(("layer_scalar", "A_log")):  # Their first values would hide mistakes.
            values.uniform_(*(0.5, 1.5) if key.endswith("scalar") else (-4, 1))
    peer.save_pretrained(folder)
    model = with_any_tokenizer(ZeroPoint.from_pretrained(folder))
    export(model, folder / "ours.gguf", "F32")

    # Gemma's converter counts the tokens in this file.
    counted = {"model": {"vocab": list(range(config.vocab_size))}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(counted))
    convert(folder, path := REFERENCES / "run" / f"{name}.gguf")
    ids = np.random.default_rng(0).integers(config.vocab_size, size=24)
    logits = llama_cpp_logits(path, ids)
    save_file({"ids": ids, "logits": logits}, path.with_suffix(".safetensors"))
    error = np.abs(llama_cpp_logits(folder / "ours.gguf", ids) - model(ids[None]).data).max()
    print(f"{name}: on our export, llama.cpp's logits are within {error:.1e} of ours")


def main() -> None:
    sys.path[:0] = [str(ROOT), sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    from tests.gguf.configs import CONFIGS

    (REFERENCES / "run").mkdir(exist_ok=True)
    for name in sys.argv[2:] or [*CHECKPOINTS, *CONFIGS]:
        if name in CHECKPOINTS:
            convert(ROOT / "tests/references" / name, REFERENCES / f"{name}.gguf")
        else:
            with tempfile.TemporaryDirectory() as folder:
                record(name, Path(folder))


if __name__ == "__main__":
    main()
