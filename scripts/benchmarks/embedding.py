"""Embedding the texts of a file with all-MiniLM-L6-v2: tokenizing, the model and the pooling."""

from collections.abc import Callable, Iterator

import numpy as np

from benchmarks.harness import Contender, rate
from benchmarks.report import Row, table, versus
from benchmarks.sections import Bench
from zeropoint import Bert
from zeropoint.base.threads import thread_count
from zeropoint.data.labelled import read_row_texts

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
ONNX_FILES = {"float32": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}
BATCH_SIZES = (32, 128)  # sentence-transformers gets both, and the faster counts.
PEER, ONNX = "sentence-transformers", "ONNX Runtime"

Embed = Callable[[list[str]], np.ndarray]


def embed(bench: Bench) -> Iterator[Row | str]:
    if (path := bench.rows) is None:
        yield "Embedding needs --rows."
        return

    def contender(library: str, setting: str | int, backend: str = "numba") -> Contender:
        arguments = {"path": path, "library": library, "setting": setting}
        return Contender("embedding.speed", arguments, backend)

    results = bench.race(
        {dtype: contender("ZeroPoint", dtype) for dtype in ("int8", "float32")}
        | {f"{PEER}, batches of {size}": contender(PEER, size) for size in BATCH_SIZES}
        | {f"{ONNX}, {dtype}": contender(ONNX, dtype) for dtype in ONNX_FILES}
        | {"numpy": contender("ZeroPoint", "float32", "numpy")}
    )
    for dtype in ("int8", "float32"):
        yield versus(f"Embed, {dtype}, in texts/s", results, dtype, PEER)
        yield versus(f"Embed, {dtype}, in texts/s", results, dtype, f"{ONNX}, {dtype}")
    yield versus("Embed, NumPy only", results, "numpy", PEER)


def cosines(bench: Bench) -> Iterator[Row | str]:
    """How near each text's vector in int8 is to its vector in float32."""
    if bench.rows is None:
        yield "Embedding needs --rows."
        return
    texts = read_row_texts(bench.rows)
    exact = _ours("float32")(texts)
    found = {x: np.vecdot(LIBRARIES[x]("int8")(texts), exact) for x in ("ZeroPoint", ONNX)}
    rows = [[name, f"{each.mean():.4f}", f"{each.min():.4f}"] for name, each in found.items()]
    yield table(["In int8", "Mean cosine to float32", "Lowest"], rows)


def speed(path: str, library: str, setting: str | int) -> Callable[[], float]:
    """The first turn only warms up, for which a tenth of the texts is enough."""
    work, texts = LIBRARIES[library](setting), read_row_texts(path)
    turns = [texts[::10]]
    return rate(lambda: work(turns.pop() if turns else texts), len(texts))


def _ours(dtype: str) -> Embed:
    return Bert.from_pretrained(MODEL, dtype=dtype).embed


def _sentence_transformers(batch_size: int) -> Embed:
    import torch
    import transformers
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(thread_count())
    transformers.logging.disable_progress_bar()
    model = SentenceTransformer(MODEL, device="cpu")
    return lambda texts: model.encode(texts, batch_size=batch_size)


def _onnx_runtime(dtype: str) -> Embed:
    """Batches of 32, sorted by tokens, so that there is next to no padding."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    from zeropoint.text.batching import padded

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_MODEL, ONNX_FILES[dtype]), options)
    tokenizer = Tokenizer.from_file(hf_hub_download(ONNX_MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)

    def work(texts: list[str]) -> np.ndarray:
        rows = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        order, sums = np.argsort([len(row) for row in rows]), []
        for chosen in np.split(order, range(32, len(order), 32)):
            ids, mask = padded([rows[number] for number in chosen])
            inputs = {"input_ids": ids, "attention_mask": mask * 1, "token_type_ids": ids * 0}
            sums.append((session.run(None, inputs)[0] * mask[..., None]).sum(axis=1))
        vectors = np.concatenate(sums)[order.argsort()]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return work


LIBRARIES: dict[str, Callable[..., Embed]] = {
    "ZeroPoint": _ours,
    PEER: _sentence_transformers,
    ONNX: _onnx_runtime,
}
