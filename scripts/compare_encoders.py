"""Real encoders beside transformers and sentence-transformers. Prints Markdown.

pip install ".[peers]"
python scripts/compare_encoders.py [REPO...]
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from zeropoint import Bert, no_grad

TEXTS = [
    "Where is my card?",
    "",
    "  Naïve café owners in 東京 don't pay 1,000 €!\n\tПривет,  мир 🙂 ",
    "The river rose all night, and by morning the town had a lake where its market used to be. "
    * 8,
]
NAMES = [
    "Angela Merkel met Tim Cook of Apple in São Paulo.",
    "  🙂 Zoë Brontë-Nakamura flew from Reykjavík to New York, for the United Nations.",
    "Nothing here has a name.",
]
QUERY, TOO_LONG = "How high did the river get?", TEXTS[-1] * 4


def embeddings(repo: str) -> float:
    """With a prompt and without, and with a text past the model's length."""
    ours, theirs = Bert.from_pretrained(repo), SentenceTransformer(repo, device="cpu")
    calls = ([*TEXTS, TOO_LONG], None), (TEXTS[:3], "query: ")
    return max(
        abs(ours.embed(x, p) - theirs.encode(x, prompt=p, batch_size=1)).max() for x, p in calls
    )


def reranking(repo: str) -> float:
    documents = [*TEXTS, TOO_LONG]
    theirs = CrossEncoder(repo, device="cpu").rank(QUERY, documents, batch_size=1)
    ours = Bert.from_pretrained(repo).rerank(QUERY, documents)
    assert [index for index, _ in ours] == [hit["corpus_id"] for hit in theirs]
    return max(abs(logit - hit["score"]) for (_, logit), hit in zip(ours, theirs, strict=True))


def entities(repo: str) -> float:
    """The labels and the characters' offsets must be equal."""
    pipeline = _pipeline("ner", repo, aggregation_strategy="first")
    theirs = [entity for text in NAMES for entity in pipeline(text)]
    ours = [entity for found in Bert.from_pretrained(repo).tag(NAMES) for entity in found]
    spans = [(x["label"], x["start"], x["end"]) for x in ours]
    assert spans == [(x["entity_group"], x["start"], x["end"]) for x in theirs]
    return max(abs(a["score"] - b["score"]) for a, b in zip(ours, theirs, strict=True))


def probabilities(repo: str) -> float:
    items = [*TEXTS, {"text": QUERY, "text_pair": TEXTS[0]}]
    theirs = _pipeline("text-classification", repo)(items, top_k=None)
    ours = Bert.from_pretrained(repo).classify([*TEXTS, (QUERY, TEXTS[0])])
    rows = zip(ours, theirs, strict=True)
    return max(abs(row[x["label"]] - x["score"]) for row, found in rows for x in found)


def logits(repo: str) -> float:
    """Of masked words, in a padded batch. The ids, and the guesses for a mask, must be equal."""
    ours, fill = Bert.from_pretrained(repo), _pipeline("fill-mask", repo)
    assert ours.tokenizer is not None
    texts = [f"Paris is the {fill.tokenizer.mask_token} of France.", *TEXTS[2:]]
    assert [ours.tokenizer.encode(text) for text in texts] == fill.tokenizer(texts)["input_ids"]
    assert [word for word, _ in ours.fill_mask(texts[0])] == [
        x["token_str"] for x in fill(texts[0])
    ]
    batch = fill.tokenizer(texts, padding=True, return_tensors="pt")
    ids, mask = batch["input_ids"].numpy(), batch["attention_mask"].numpy() == 1
    theirs = fill.model(**batch).logits.numpy()[mask]
    del fill
    return np.abs(ours(ids, mask).data[mask] - theirs).max()


def _pipeline(task: Any, repo: str, **options: Any) -> Any:
    return transformers.pipeline(task, repo, device="cpu", **options)


MODELS: dict[str, Callable[[str], float]] = {
    "sentence-transformers/all-MiniLM-L6-v2": embeddings,
    "sentence-transformers/all-mpnet-base-v2": embeddings,
    "sentence-transformers/distiluse-base-multilingual-cased-v2": embeddings,
    "intfloat/e5-small-v2": embeddings,
    "cross-encoder/ms-marco-MiniLM-L6-v2": reranking,
    "dslim/bert-base-NER": entities,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": probabilities,
    "google-bert/bert-base-uncased": logits,
    "FacebookAI/roberta-base": logits,
    "FacebookAI/xlm-roberta-base": logits,
    "answerdotai/ModernBERT-base": logits,
}


def difference(repo: str) -> float:
    """The largest, between our results and theirs."""
    with no_grad(), torch.no_grad():
        return float(MODELS[repo](repo))


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    print("| Model | Compared | Largest difference |\n| --- | --- | --- |")
    for name in sys.argv[1:] or MODELS:
        print(f"| {name} | {MODELS[name].__name__} | {difference(name):.1e} |", flush=True)
