"""Have transformers and sentence-transformers write tiny random encoders, with their results.

    python scripts/record_encoder_references.py tests/models/bert/references

The default tests read these records, and so need no PyTorch.
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from record_bert_references import CONFIG, LABELS, TEXTS, VOCABULARY
from record_references import shake
from safetensors.torch import save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

LENGTHS = [140, 33, 3]  # past MPNet's last bucket, and past a block of queries
EVERY = 9  # of the tokens' results, only each ninth is kept
COMMON = {"vocab_size": len(VOCABULARY), "max_position_embeddings": 144, "pad_token_id": 0}
SIZES = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
LIKE_BERT = SIZES | {"intermediate_size": 12, "layer_norm_eps": 1e-3}
MODERN = SIZES | {"intermediate_size": 6, "num_hidden_layers": 3, "local_attention": 11}
MODERN |= {f"{role}_token_id": 2 for role in ("bos", "eos", "cls", "sep")}
FAMILIES: dict[str, dict[str, Any]] = {
    "roberta": LIKE_BERT | {"hidden_act": "gelu_new", "pad_token_id": 1, "type_vocab_size": 1},
    "xlm-roberta": LIKE_BERT,
    "distilbert": SIZES | {"hidden_dim": 12},
    "mpnet": LIKE_BERT | {"pad_token_id": 1},
    "modernbert": MODERN | {"global_attn_every_n_layers": 2, "local_rope_theta": 50.0},
}
BIASES = {f"{part}_bias": True for part in ("norm", "attention", "mlp", "classifier")}
OWN_KEYS = {
    "modernbert-labels": BIASES | {"classifier_pooling": "mean"},
    "modernbert-words": {"decoder_bias": False},
}
HEADS = {
    "plain": transformers.AutoModel,
    "words": transformers.AutoModelForMaskedLM,
    "labels": transformers.AutoModelForSequenceClassification,
    "tags": transformers.AutoModelForTokenClassification,
}
TAGS = {"id2label": dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))}
QUERY, DOCUMENTS = "a cat", ["the mat", "", "no " * 30, "sun and fog"]
PAIRS = [(QUERY, text) for text in DOCUMENTS] + [("ab " * n, "c " * 23) for n in (5, 6, 11, 12)]
SENTENCE = "Ed Ox of Rio, Al. Is Bo on?"


def write(head: str, model_type: str, keys: dict[str, Any], folder: Path) -> Any:
    shutil.rmtree(folder, ignore_errors=True)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, tokenizer_class="BertTokenizer", **keys)
    model = HEADS[head].from_config(config).eval()
    with torch.no_grad():
        shake(model, 0.3)
    model.save_pretrained(folder)
    (folder / "vocab.txt").write_text("".join(f"{token}\n" for token in VOCABULARY))
    return model


def save(tensors: dict[str, Any], path: Path) -> None:
    save_file({key: x.detach().clone().contiguous() for key, x in tensors.items()}, path)


def family(model_type: str, root: Path) -> None:
    """Each head's results on one batch, and the classifier's gradients."""
    torch.manual_seed(0)
    mask = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
    ids = torch.randint(2, len(VOCABULARY), mask.shape, dtype=torch.int16)
    expected = {"input_ids": ids, "attention_mask": mask}
    for head in ["words", "labels"] if model_type == "xlm-roberta" else HEADS:
        keys = COMMON | FAMILIES[model_type] | OWN_KEYS.get(f"{model_type}-{head}", {})
        keys |= {"labels": LABELS, "tags": TAGS}.get(head, {})
        model = write(head, model_type, keys, root / model_type / head)
        output = model(input_ids=ids.long(), attention_mask=mask.long())[0]
        expected[head] = output[mask][::EVERY] if output.ndim == 3 else output
        if head == "labels":
            output.sin().sum().backward()
            expected |= {f"gradient.{name}": p.grad for name, p in model.named_parameters()}
    save(expected, root / model_type / "expected.safetensors")


def reranker(folder: Path) -> None:
    model = write("labels", "bert", CONFIG | {"num_labels": 1}, folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    options = {"padding": True, "truncation": True, "max_length": 24, "return_tensors": "pt"}
    logits = model(**tokenizer(*map(list, zip(*PAIRS, strict=True)), **options)).logits[:, 0]
    expected = {"pairs": PAIRS, "logits": logits.tolist()}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def tagger(folder: Path) -> None:
    write("tags", "bert", CONFIG | TAGS, folder)
    pipeline = transformers.pipeline("ner", str(folder), aggregation_strategy="first", device="cpu")
    found = [
        (x["entity_group"], x["start"], x["end"], float(x["score"])) for x in pipeline(SENTENCE)
    ]
    (folder / "expected.json").write_text(json.dumps({"text": SENTENCE, "entities": found}) + "\n")


def sentences(base: Path, folder: Path) -> None:
    """Every pooling without the prompt's tokens, and then three Dense modules."""
    shutil.rmtree(folder, ignore_errors=True)
    torch.manual_seed(0)
    steps = [
        modules.Transformer(str(base)),
        modules.Pooling(16, modules.Pooling.POOLING_MODES, include_prompt=False),
        modules.Dense(96, 12, use_residual=True),
        modules.Normalize(),
        modules.Dense(12, 12, activation_function=torch.nn.GELU(), use_residual=True),
        modules.Dense(12, 7, bias=False, activation_function=torch.nn.Identity()),
    ]
    prompts = {"query": "q ", "document": "do ", "other": "x y "}
    model = SentenceTransformer(modules=steps, prompts=prompts, default_prompt_name="other")
    model.save(str(folder), create_model_card=False)
    calls = {"default": {}, "query": {"prompt_name": "query"}, "none": {"prompt": ""}}
    expected = {k: model.encode(TEXTS, convert_to_tensor=True, **x) for k, x in calls.items()}
    save(expected, folder / "expected.safetensors")


if __name__ == "__main__":
    references = Path(sys.argv[1])
    for name in FAMILIES:
        family(name, references)
    reranker(references / "reranker")
    tagger(references / "tagger")
    sentences(references / "plain", references / "sentences")
