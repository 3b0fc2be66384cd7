import itertools
import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.models.bert import samples
from tests.models.bert.samples import PAIRS, REFERENCES, ROWS, expected, load, output, real_part
from zeropoint import Bert, no_grad
from zeropoint.hub.source import open_source
from zeropoint.text.batching import Fitter
from zeropoint.text.tokenizer_files import load_tokenizer
from zeropoint.training.config import TrainConfig

pytestmark = pytest.mark.peers

TEXTS = ["Paris is the [MASK] of France.", "", "Naïve café owners in 東京 don't pay 1,000 €! " * 4]


def test_bert_base_agrees_in_a_padded_batch():
    import transformers

    name = "google-bert/bert-base-uncased"
    model, fill = Bert.from_pretrained(name), transformers.pipeline("fill-mask", name, device="cpu")
    batch = fill.tokenizer(TEXTS, padding=True, return_tensors="pt")
    ids, mask = batch["input_ids"].numpy(), batch["attention_mask"].numpy()
    assert [model.tokenizer.encode(text) for text in TEXTS] == fill.tokenizer(TEXTS)["input_ids"]
    with no_grad():
        ours = model(ids, mask).data[mask == 1]
    error = np.abs(ours - fill.model(**batch).logits.detach().numpy()[mask == 1]).max()
    print(f"Largest difference in logits: {error:.1e}")
    assert error < 2e-3
    assert model.fill_mask(TEXTS[0]) == [
        (guess["token_str"], pytest.approx(guess["score"], abs=1e-4)) for guess in fill(TEXTS[0])
    ]


def test_minilm_agrees_in_a_padded_batch_and_past_its_length():
    import torch
    import transformers

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", [*TEXTS, TEXTS[2] * 9]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
    states = transformers.AutoModel.from_pretrained(name)(**batch).last_hidden_state.detach()
    theirs = torch.nn.functional.normalize((states * batch["attention_mask"][..., None]).sum(1))
    error = np.abs(Bert.from_pretrained(name).embed(texts) - theirs.numpy()).max()
    print(f"Largest difference in embeddings: {error:.1e}")
    assert error < 1e-4


@pytest.mark.parametrize("kind", ["plain", "words"])
@pytest.mark.parametrize("label_column", ["topic", None])
@pytest.mark.parametrize("lora", [None, 2])
def test_results_load_in_transformers_and_peft(kind, label_column, lora, tmp_path):
    import peft
    import transformers

    model = load(kind)
    model.finetune(ROWS, out=tmp_path, steps=3, lr=0.01, label_column=label_column, lora=lora)
    auto = transformers.AutoModelForMaskedLM
    if label_column:
        auto = transformers.AutoModelForSequenceClassification
    if lora:
        base = auto.from_pretrained(REFERENCES / kind, num_labels=3)
        theirs = peft.PeftModel.from_pretrained(base, tmp_path)
    else:
        theirs, report = auto.from_pretrained(tmp_path, output_loading_info=True)
        assert not report["missing_keys"] and not report["mismatched_keys"]
        assert all("pooler" in key and not label_column for key in report["unexpected_keys"])
        assert not label_column or [*theirs.config.id2label.values()] == model.labels
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    logits = (
        theirs(**tokenizer(samples.TEXTS, padding=True, return_tensors="pt"))
        .logits.detach()
        .numpy()
    )
    assert_allclose(output(model), real_part(logits, expected(kind)), atol=2e-4)


@pytest.mark.parametrize("repo", ["intfloat/e5-small-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"])
def test_small_hub_models_agree(repo):
    script = runpy.run_path(str(Path(__file__).parents[3] / "scripts/compare_encoders.py"))
    assert script["difference"](repo) < 1e-4


@pytest.mark.parametrize("repo", ["FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"])
def test_a_hub_tokenizer_gives_the_same_texts_and_pairs(repo):
    import transformers

    theirs, fit = (
        transformers.AutoTokenizer.from_pretrained(repo),
        Fitter(load_tokenizer(open_source(repo)), 40),
    )
    texts = [" a <mask> b  c\n", "", TEXTS[2]]
    for pair in [*itertools.product(texts, texts[::2]), *zip(texts, strict=True)]:
        ids = theirs(*pair, truncation=True, max_length=40)["input_ids"]
        assert fit(pair if len(pair) == 2 else pair[0])[0].ids == ids


def test_the_gradient_on_pairs_is_that_of_sentence_transformers():
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    theirs, ours = (
        SentenceTransformer(str(REFERENCES / "sentences"), device="cpu"),
        load("sentences"),
    )
    rows = [
        row | {"negative": f"no {letter}"} for row, letter in zip(PAIRS, "abcdefgh", strict=True)
    ]
    prompts = {"anchor": "q ", "positive": "do ", "negative": "do "}
    batch = [theirs.preprocess([row[key] for row in rows], prompt=x) for key, x in prompts.items()]
    (loss := MultipleNegativesRankingLoss(theirs.eval())(batch, torch.empty(0))).backward()
    task = ours._task(rows, None)
    task.find_data(config := TrainConfig(batch_size=8))
    (found := task.read(config)[0].objective(np.arange(8)).loss / 8).backward()
    assert found.item() == pytest.approx(loss.item(), rel=1e-4)
    weights = dict(theirs[0].auto_model.named_parameters())
    for name, parameter in ours.model.named_parameters():
        wanted = weights[ours._spec.names.stored(f"model.{name}")].grad
        assert_allclose(parameter.grad, wanted, atol=2e-5, rtol=1e-3, err_msg=name)


@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.parametrize(
    "kind", ["sentences", "roberta/words", "distilbert/labels", "mpnet/plain", "modernbert/words"]
)
def test_tuned_embeddings_load_in_sentence_transformers(kind, lora, tmp_path):
    from sentence_transformers import SentenceTransformer

    model, texts = load(kind), ["a cat", "be " * 99]
    before = model.embed(texts)
    model.finetune(PAIRS, out=tmp_path, steps=2, lr=0.02, lora=lora)
    theirs = SentenceTransformer(str(tmp_path), device="cpu").encode(texts)
    assert_allclose(model.embed(texts), theirs, atol=5e-5)
    assert abs(before - theirs).max() > 1e-3


@pytest.mark.parametrize(
    ("kind", "lora"),
    [
        *itertools.product(["reranker"], [None, 2]),
        *((kind, None) for kind in ("sentences", "roberta/words", "modernbert/words")),
    ],
)
def test_a_tuned_classifier_of_pairs_loads_in_sentence_transformers(kind, lora, tmp_path):
    from sentence_transformers import CrossEncoder

    model, pairs = load(kind), [("a cat", "sun"), ("a cat", "be " * 99)]
    model.finetune(samples.LABELLED_PAIRS, out=tmp_path, steps=2, lr=0.02, lora=lora)
    if lora:  # CrossEncoder opens no adapter.
        model.merge_adapter()
        model.save_pretrained(tmp_path := tmp_path / "merged")
    theirs = CrossEncoder(str(tmp_path), device="cpu", max_length=model.context)
    chances = [[row[label] for label in model.labels] for row in model.classify(pairs)]
    assert_allclose(np.squeeze(chances), theirs.predict(pairs, apply_softmax=True), atol=5e-5)


@pytest.mark.parametrize("family", ["roberta", "distilbert", "mpnet", "modernbert"])
@pytest.mark.parametrize("head", ["labels", "tags"])
def test_adapters_go_to_and_from_peft(family, head, tmp_path):
    import peft
    import torch
    import transformers

    task, auto = {
        "labels": ("SEQ_CLS", transformers.AutoModelForSequenceClassification),
        "tags": ("TOKEN_CLS", transformers.AutoModelForTokenClassification),
    }[head]
    base, ids = REFERENCES / family / head, torch.arange(5, 25)[None]
    target = {"roberta": "value", "distilbert": "v_lin", "mpnet": "v", "modernbert": "Wo"}[family]
    config = peft.LoraConfig(task_type=task, target_modules=[target], r=2)
    theirs = peft.get_peft_model(auto.from_pretrained(base), config).eval()
    for parameter in theirs.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter) * parameter.requires_grad
    theirs.save_pretrained(tmp_path / "theirs")
    ours = Bert.from_pretrained(tmp_path / "theirs")
    assert_allclose(ours(ids.numpy()).data, theirs(input_ids=ids).logits.detach(), atol=1e-4)

    ours = Bert.from_pretrained(base)
    ours.add_adapter(2)
    for parameter in ours.parameters():
        parameter.data += 0.1 * np.cos(parameter.data) * parameter.requires_grad
    ours.save_pretrained(tmp_path / "ours")
    theirs = peft.PeftModel.from_pretrained(auto.from_pretrained(base), tmp_path / "ours")
    assert_allclose(ours(ids.numpy()).data, theirs(input_ids=ids).logits.detach(), atol=1e-4)
