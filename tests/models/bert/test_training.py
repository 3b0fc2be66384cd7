import json
import re
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

from tests.models.bert.samples import REFERENCES, ROWS, copy_of, load, output, read
from tests.tiny import run_command, write_rows
from zeropoint import Bert, ZeroPointError
from zeropoint.cli.commands import zeropoint
from zeropoint.training.config import TrainConfig
from zeropoint.training.objectives.encoder import Masker

TEXTS = [row["text"] for row in ROWS]
LABELLED = {"label_column": "topic", "val_fraction": 0}


def invoke(*arguments):
    return CliRunner().invoke(zeropoint, list(map(str, arguments)))


def picks(model):
    return [next(iter(row)) for row in model.classify(TEXTS)]


@pytest.mark.parametrize(
    ("kind", "options"),
    [("plain", {}), ("words", {"lora": 4}), ("labels", {"lora": 4, "merge": True})],
)
def test_a_classifier_learns_and_reloads(kind, options, tmp_path):
    model = load(kind)
    history = model.finetune(
        ROWS, out=tmp_path, steps=60, lr=0.01, new_head=kind == "labels", **LABELLED, **options
    )
    assert picks(model) == [row["topic"] for row in ROWS]
    assert history[-1]["loss"] < history[0]["loss"] / 2
    assert Bert.from_pretrained(tmp_path).classify(TEXTS) == model.classify(TEXTS)
    assert "pipeline_tag: text-classification" in (tmp_path / "README.md").read_text()


def test_a_new_classifier_starts_better_than_chance_and_a_trained_one_is_kept():
    model = load("plain", labels=["sky", "pet", "unseen", "fruit"])
    model.finetune(ROWS, steps=1, lr=0)
    assert model.labels == ["sky", "pet", "unseen", "fruit"]
    assert model._evaluate(ROWS, TrainConfig())["accuracy"] > 0.6
    before = output(model)
    model.finetune(ROWS[:10], steps=1, lr=0)
    assert_array_equal(output(model), before)


def test_lora_trains_every_adapter_and_the_head_and_nothing_else(tmp_path):
    model = load("plain", labels=["fruit", "pet", "sky"])
    model.add_adapter(2)
    before = model.state_dict()
    model.finetune(ROWS, steps=3, out=tmp_path, **LABELLED)
    changed = {name for name, x in model.state_dict().items() if (x != before[name]).any()}
    assert changed == {n for n in before if ".adapter." in n or not n.startswith("model.")}
    config = read(tmp_path / "adapter_config.json")
    assert (config["task_type"], config["modules_to_save"]) == ("SEQ_CLS", ["classifier", "pooler"])


@pytest.mark.parametrize("kind", ["plain", "words"])
@pytest.mark.parametrize("lora", [None, 2])
def test_masked_words_are_learned_and_reload(kind, lora, tmp_path):
    model = load(kind)
    history = model.finetune(
        ROWS, val_data=ROWS, out=tmp_path, steps=20, lr=0.01, lora=lora, save_every=10
    )
    assert history[-1]["val_loss"] < history[9]["val_loss"]
    assert_array_equal(output(Bert.from_pretrained(tmp_path)), output(model))


@pytest.mark.parametrize("task", [LABELLED, {}])
@pytest.mark.parametrize("lora", [None, 2])
def test_a_resumed_run_is_bit_equal(task, lora, tmp_path):
    whole = load("plain")
    whole.finetune(ROWS, out=tmp_path, steps=6, batch_size=8, save_every=4, lora=lora, **task)
    (tmp_path / "trainer_state.json").unlink()
    checkpoint = tmp_path / "checkpoints/step-4"
    for model, out in ((Bert.from_pretrained(checkpoint), None), (load("plain"), tmp_path)):
        assert model.finetune(ROWS, out=out, resume=True, **task)[-2]["step"] == 5
        assert_array_equal(output(model), output(whole))


def test_recomputing_gives_the_same_weights(tmp_path):
    config = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    folder, results = copy_of("plain", tmp_path, config), []
    for recompute in (False, True):
        model = Bert.from_pretrained(folder)
        model.finetune(ROWS, steps=2, optimizer="sgd", lr=0.1, recompute=recompute, **LABELLED)
        results.append(output(model))
    assert_allclose(*results, atol=1e-4)


def test_masked_word_scores_do_not_depend_on_the_batch_size():
    one, five = (load("words")._evaluate(ROWS, TrainConfig(batch_size=n)) for n in (1, 5))
    assert one == pytest.approx(five, rel=1e-5)


def test_masks_follow_berts_rule():
    ids = np.tile(np.arange(5, 55), 400)
    shown, labels = Masker(load("words").tokenizer)(np.append(ids, 3), np.random.default_rng(0))
    assert (shown[0], shown[-1], labels[0], labels[-1]) == (2, 3, -100, -100)
    shown, labels = shown[1:-1], labels[1:-1]
    asked = labels != -100
    assert asked.sum() == 3000 and (labels == ids)[asked].all() and (shown == ids)[~asked].all()
    shares = [np.mean(shown[asked] == 4), np.mean((shown == ids)[asked])]
    assert shares == pytest.approx([0.8, 0.1], abs=0.025)


@pytest.mark.parametrize(
    ("kind", "options", "advice"),
    [
        ("labels", LABELLED, "item 1: the label 'fruit' is unknown.*'red'.*new_head=True"),
        (
            "plain",
            {"label_column": "topic", "val_data": [{"text": "a", "topic": "pets"}]},
            "Did you mean 'pet'",
        ),
        ("plain", {"label_column": "tpoic"}, "'tpoic', but it has 'text', 'topic'"),
        ("plain", {"seq_len": 25}, "from 4 to this model's length, 24"),
        ("words", {"prompt_column": "text"}, "with label_column"),
    ],
)
def test_a_refused_run_changes_nothing(kind, options, advice, tmp_path):
    model = load(kind)
    with pytest.raises(ZeroPointError, match=advice):
        model.finetune(ROWS, out=tmp_path / "run", **options)
    assert_array_equal(output(model), output(load(kind)))
    assert not (tmp_path / "run").exists()


def test_an_adapter_from_the_command_line_scores_the_same_in_a_new_process(tmp_path):
    data, out = write_rows(tmp_path / "rows.jsonl", ROWS), tmp_path / "run"
    flags = ["--data", data, "--label-column", "topic"]
    done = invoke("finetune", REFERENCES / "plain", *flags, "--lora", 2, "--out", out)
    assert done.exit_code == 0, done.output
    chances = Bert.from_pretrained(out).classify(TEXTS)
    loss = -np.mean([np.log(c[row["topic"]]) for c, row in zip(chances, ROWS, strict=True)])
    results = json.loads(run_command("eval", out, "--data", data, "--json").stdout)
    assert (results["rows"], results["loss"]) == (24, pytest.approx(loss, rel=1e-4))


def test_embed_writes_a_row_for_each_row_and_keeps_an_earlier_file(tmp_path):
    rows, out = [*ROWS, {"text": ""}], tmp_path / "new" / "vectors.npy"
    command = ["embed", REFERENCES / "plain", "--data", write_rows(tmp_path / "a.jsonl", rows)]
    assert invoke(*command, "--out", out).exit_code == 0
    assert "--overwrite" in invoke(*command, "--out", out).stderr
    assert invoke("embed", tmp_path, *command[2:], "--out", out, "--overwrite").exit_code == 1
    assert_array_equal(np.load(out), load("plain").embed([*TEXTS, ""]))
    assert [*out.parent.iterdir()] == [out]


def test_embed_notices_a_disk_that_fills_at_the_last_byte(tmp_path):
    resource, out = pytest.importorskip("resource"), tmp_path / "vectors.npy"
    command = ["embed", REFERENCES / "plain", "--data", write_rows(tmp_path / "a.jsonl", ROWS)]
    invoke(*command, "--out", out)
    whole, usual = out.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(whole) - 1, usual[1]))
    try:
        assert "File too large" in invoke(*command, "--out", out, "--overwrite").stderr
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert out.read_bytes() == whole


def test_embed_removes_what_a_killed_run_left(tmp_path):
    out = tmp_path / "new" / "vectors.npy"
    command = ["embed", REFERENCES / "plain", "--data", write_rows(tmp_path / "a.jsonl", ROWS)]
    dies = "import os, zeropoint.cli as c; os.replace = lambda *_: os._exit(9); c.main()"
    assert subprocess.run([sys.executable, "-c", dies, *command, "--out", out]).returncode == 9
    assert invoke(*command, "--out", out).exit_code == 0 and [*out.parent.iterdir()] == [out]


def test_commands_refuse_the_wrong_kind(base, tmp_path):
    data = ["--data", write_rows(tmp_path / "rows.jsonl", ROWS)]
    for arguments, advice in [
        (["generate", REFERENCES / "words", "Hi"], "zeropoint embed"),
        (["chat", REFERENCES / "words"], "zeropoint embed"),
        (["embed", base, *data, "--out", tmp_path / "a.npy"], "zeropoint generate"),
        (["eval", REFERENCES / "plain", *data], "no head"),
        (["eval", REFERENCES / "words", *data, "--label-column", "topic"], "no classifier"),
    ]:
        done = invoke(*arguments)
        assert done.exit_code == 1 and advice in done.stderr


def test_info_shows_the_size_and_the_labels():
    count = sum(parameter.size for parameter in load("labels").parameters())
    facts = invoke("info", REFERENCES / "labels").stdout
    assert f" {count:,}\n" in facts and "red, green, blue" in facts


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        (LABELLED, r"\[CLS\] fig a fig \[SEP\]\nLabel: \[\[fruit\]\]"),
        ({"val_fraction": 0}, r"\[CLS\] .*\nTo guess: \[CLS\].*\[\[.+\]\].*"),
    ],
)
def test_a_dry_run_shows_what_is_learned_and_changes_nothing(options, shown, caplog, capsys):
    model = load("plain")
    model.finetune(ROWS, dry_run=True, **options)
    assert re.search(shown, caplog.text + capsys.readouterr().out)
    assert_array_equal(output(model), output(load("plain")))
