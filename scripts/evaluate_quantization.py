"""How far quantized models are from their original, on text that no calibration saw.

python scripts/evaluate_quantization.py MODEL --text FILE... --arms int8 int4 FOLDER Q4_0.gguf

An arm is a dtype to round MODEL to, the folder of a quantized checkpoint, or a GGUF file, which
llama.cpp runs (llama-cpp-python). All read the same ids, with their own rounding of activations.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from zeropoint import ZeroPoint
from zeropoint.base.threads import thread_count
from zeropoint.kernels.formats import DTYPES
from zeropoint.quantization.run import divergence

LENGTH = 512
Logits = Callable[[np.ndarray], np.ndarray]  # from one row of ids


def ours(model: ZeroPoint) -> Logits:
    return lambda ids: model([ids], cache=model.new_cache()).data[0]


def llama_cpp(file: str) -> Logits:
    from llama_cpp import Llama

    threads = {"n_threads": thread_count(), "n_threads_batch": thread_count()}
    model = Llama(file, n_ctx=LENGTH, logits_all=True, verbose=False, **threads)

    def logits(ids: np.ndarray) -> np.ndarray:
        model.reset()
        model.eval(ids.tolist())
        return model.scores[: len(ids)]

    return logits


def open_arm(arm: str, source: str) -> tuple[Logits, int]:
    """Also the bytes of its weights."""
    if arm.endswith(".gguf"):
        from gguf import GGUFReader

        return llama_cpp(arm), sum(int(tensor.n_bytes) for tensor in GGUFReader(arm).tensors)
    is_dtype = arm in DTYPES
    model = ZeroPoint.from_pretrained(
        source if is_dtype else arm, dtype=arm if is_dtype else "auto"
    )
    return ours(model), sum(parameter.data.nbytes for parameter in model.parameters())


def spread_rows(model: ZeroPoint, path: Path, count: int) -> np.ndarray:
    """Rows of LENGTH + 1 ids, from evenly spaced places in a file."""
    text = path.read_text(encoding="utf-8")
    starts = range(0, len(text) - len(text) % count, len(text) // count)
    return np.array(
        [model.tokenizer.encode(text[at:][: 20 * LENGTH])[: LENGTH + 1] for at in starts]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--text", nargs="+", type=Path, required=True)
    parser.add_argument("--arms", nargs="+", required=True)
    parser.add_argument("--rows", type=int, default=8, help=f"of {LENGTH} tokens, from each file")
    options = parser.parse_args()

    original = ZeroPoint.from_pretrained(options.model)  # "auto" loses nothing.
    rows = np.array([spread_rows(original, path, options.rows) for path in options.text])
    shape = *rows.shape[:2], LENGTH, len(original.lm_head.weight)
    with tempfile.TemporaryFile() as file:
        exact = np.memmap(file, np.float32, "w+", shape=shape)
        for at in np.ndindex(shape[:2]):
            exact[at] = ours(original)(rows[at][:-1])
        del original
        print("| Arm | MB | Text | KL | Same likeliest token | Perplexity | The original's |")
        for arm in options.arms:
            logits, size = open_arm(arm, options.model)
            for path, wanted, own in zip(options.text, exact, rows, strict=True):
                pairs = zip(wanted, own, strict=True)
                found = divergence((x, logits(ids[:-1]), ids[1:]) for x, ids in pairs)
                print(
                    f"| {Path(arm).name} | {size / 1e6:.1f} | {path.name} | {found.kl:.4f} "
                    f"| {found.same_top:.1%} | {found.perplexity:.3f} "
                    f"| {found.original_perplexity:.3f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
