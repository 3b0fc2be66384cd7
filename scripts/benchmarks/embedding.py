"""Embedding the texts of a file with all-MiniLM-L6-v2: tokenizing, the model and the pooling."""

from collections.abc import Callable, Iterator

from benchmarks.harness import Contender, rate
from benchmarks.report import Row, versus
from benchmarks.sections import Bench
from zeropoint import Bert
from zeropoint.data.labelled import read_row_texts

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZES = (32, 128)  # The peer gets both, and the faster counts.


def embed(bench: Bench) -> Iterator[Row | str]:
    if bench.rows is None:
        yield "Embedding needs --rows."
        return
    path = {"path": bench.rows}
    contenders = {name: Contender("embedding.ours", path, name) for name in ("numba", "numpy")}
    for size in BATCH_SIZES:
        name = f"transformers, sorted batches of {size}"
        contenders[name] = Contender("embedding.theirs", path | {"batch_size": size})
    results = bench.race(contenders)
    yield versus("Embed, in texts/s", results, "numba", "transformers")
    yield versus("Embed, NumPy only", results, "numpy", "transformers")


def ours(path: str) -> Callable[[], float]:
    model, texts = Bert.from_pretrained(MODEL), read_row_texts(path)
    return rate(lambda: model.embed(texts), len(texts))


def theirs(path: str, batch_size: int) -> Callable[[], float]:
    """Batches are sorted by tokens, which pads less than sentence-transformers' characters do."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(MODEL), read_row_texts(path)
    model = transformers.AutoModel.from_pretrained(MODEL, add_pooling_layer=False)

    @torch.inference_mode()
    def work() -> torch.Tensor:
        rows = tokenizer(texts, truncation=True, max_length=256)["input_ids"]
        order = torch.tensor([len(row) for row in rows]).argsort()
        vectors = torch.empty(len(rows), model.config.hidden_size)
        for chosen in order.split(batch_size):
            batch = tokenizer.pad({"input_ids": [rows[n] for n in chosen]}, return_tensors="pt")
            mask = batch["attention_mask"][..., None]
            vectors[chosen] = (model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)
        return torch.nn.functional.normalize(vectors)

    return rate(work, len(texts))
