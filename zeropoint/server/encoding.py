"""The routes of encoders: embeddings as OpenAI has them, and reranking as Cohere and Jina do."""

import base64
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import numpy as np

from zeropoint.api.bert import Bert
from zeropoint.server.fields import Fields
from zeropoint.text.batching import Fitter

MAX_TEXTS = 2048
_TEXTS_AT_ONCE = 64  # After each batch, other clients get a turn, or this one's may have left.

Run = Callable[..., Awaitable[Any]]  # calls a function in the encoders' thread
Route = Callable[[Bert, Fields, Run], Awaitable[dict[str, Any]]]


async def embeddings(model: Bert, fields: Fields, run: Run) -> dict[str, Any]:
    texts, embedder = fields.texts("input", MAX_TEXTS), model._sentence_files.embedder()
    name = fields.text("prompt_name") if fields.has("prompt_name") else None
    prompt = embedder.prompt(None, name)
    is_packed = fields.choice("encoding_format", ("float", "base64"), "float") == "base64"
    if fields.integer("dimensions", embedder.width) != embedder.width:
        fields.refuse("dimensions", f"this model's vectors have {embedder.width}")
    limit = min(embedder.max_length or model.context, model.context)
    prepared = [embedder.prepared(text, prompt) for text in texts]
    usage = await run(_usage, model, fields, "input", prepared, limit)
    data: list[dict[str, Any]] = []
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        vectors = await run(model.embed, texts[start : start + _TEXTS_AT_ONCE], None, name)
        for vector in np.asarray(vectors, "<f4"):
            value = base64.b64encode(vector.tobytes()).decode() if is_packed else vector.tolist()
            data.append({"object": "embedding", "index": len(data), "embedding": value})
    return {"object": "list", "data": data, "usage": usage}


async def rerank(model: Bert, fields: Fields, run: Run) -> dict[str, Any]:
    query, documents = fields.text("query"), fields.texts("documents", MAX_TEXTS)
    top_n, with_texts = fields.integer("top_n", len(documents)), fields.flag("return_documents")
    if len(await run(model._require_tokenizer().encode, query)) >= model.context:
        fields.refuse("query", f"alone it fills this model's {model.context} tokens")
    pairs = [(query, document) for document in documents]
    usage = await run(_usage, model, fields, "documents", pairs, model.context)
    scores: dict[int, float] = {}
    for start in range(0, len(documents), _TEXTS_AT_ONCE):
        ranked = await run(model.rerank, query, documents[start : start + _TEXTS_AT_ONCE])
        scores |= {start + index: score for index, score in ranked}
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": documents[index]}} if with_texts else {})
        for index in sorted(scores, key=lambda index: (-scores[index], index))[:top_n]
    ]
    return {"results": results, "usage": usage}


def _usage(model: Bert, fields: Fields, key: str, texts: Sequence[Any], limit: int) -> Any:
    """Count the tokens that will be read. A text that is too long is cut only on request."""
    may_cut = fields.flag("truncate")
    fields.check_all_read()
    total = 0
    for index, (row, is_cut) in enumerate(map(Fitter(model._require_tokenizer(), limit), texts)):
        if is_cut and not may_cut:
            fields.refuse(
                key,
                f"item {index} is past this model's length of {limit} tokens. Shorten it, or send "
                '"truncate": true',
            )
        total += len(row.ids)
    return {"prompt_tokens": total, "total_tokens": total}
