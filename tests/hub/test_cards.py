import numpy as np
import pytest
from huggingface_hub import ModelCard

from tests.hub.samples import save
from tests.tiny import tiny_model
from zeropoint import ZeroPoint
from zeropoint.hub.cards import Card, addressed_to, is_generated, read_card, write_card
from zeropoint.hub.source import open_source


def render(folder, **fields):
    write_card(folder, Card("llama", 135_000_000, **fields))
    return (folder / "README.md").read_text("utf-8")


def test_the_client_reads_the_metadata(tmp_path):
    text = render(
        tmp_path,
        base_model="me/base",
        license={"license": "apache-2.0"},
        adapter=True,
        training={"batch_size": 4, "lr": 2e-4, "epochs": None},
        evaluation={"loss": np.float32(1.5), "perplexity": float("inf"), "tokens": 1_234_567},
    )
    data = ModelCard(text).data
    assert (data.library_name, data.pipeline_tag) == ("zeropoint", "text-generation")
    assert (data.base_model, data.base_model_relation) == ("me/base", "adapter")
    assert data.license == "apache-2.0"
    results = {row.metric_type: row.metric_value for row in data.eval_results}
    assert results == {"loss": 1.5, "tokens": 1_234_567}
    assert "| batch_size | 4 |\n| lr | 0.0002 |\n\n" in text and "135,000,000" in text


@pytest.mark.parametrize(
    ("fields", "title"),
    [
        ({}, "llama language model"),
        ({"base_model": "me/Base", "quantized": "int4"}, "Base language model (int4)"),
        (
            {"base_model": "me/Base", "usage": "chat", "adapter": True, "training": {"beta": 0.1}},
            "Base chat model, tuned by DPO (LoRA adapter)",
        ),
        (
            {"pipeline_tag": "text-classification", "training": {"datasets": "a/b, c/_d"}},
            r"llama text classifier, trained on a/b and c/\_d",
        ),
    ],
)
def test_the_title_says_what_the_model_is(fields, title, tmp_path):
    assert f"\n# {title}\n" in render(tmp_path, **fields)


def test_a_card_states_only_what_is_known(tmp_path):
    text = render(tmp_path)
    assert set(ModelCard(text).data.to_dict()) == {"library_name", "pipeline_tag", "tags"}
    assert "None" not in text and "Training" not in text and "Evaluation" not in text


def test_paths_and_tokens_stay_out(tmp_path):
    token = "hf_" + "x" * 34
    text = render(
        tmp_path,
        base_model="/home/secret/base",
        training={"data": [tmp_path / "a.csv", "C:\\secret\\b.csv"], "note": token},
        evaluation={"loss": 1.0},
        evaluation_data="../secret/c.csv",
    )
    assert "a.csv, b.csv" in text and "c.csv" in text
    assert not any(word in text for word in ("secret", str(tmp_path), token))


def test_users_text_stays_text(tmp_path):
    name = "a|b\n---\nlicense: mit\n<img> [x](y) {{ 6 * 7 }} `é`"
    text = render(tmp_path, training={"column": name}, evaluation={"x": 1}, evaluation_data=name)
    card = ModelCard(text)
    assert card.data.license is None
    assert card.data.eval_results[0].dataset_name == name.replace("\n", " ")
    assert r"| a\|b --- license: mit \<img\> \[x\](y) {{ 6 \* 7 }} \`é\` |" in card.text


@pytest.mark.parametrize(
    ("edit", "kept"),
    [
        (lambda card: b"# Mine \xe9", True),
        (lambda card: card + b"A note.\n", True),
        (lambda card: card.replace(b"Usage", b"Use"), True),
        (lambda card: card.replace(b"\n", b"\r\n"), False),
        (lambda card: card, False),
    ],
)
def test_a_save_keeps_a_card_that_the_user_touched(tmp_path, edit, kept):
    readme = save(tmp_path) / "README.md"
    readme.write_bytes(edited := edit(readme.read_bytes()))
    save(tmp_path, adapter_of="me/base")
    assert (readme.read_bytes() == edited) == kept
    assert (b"LoRA adapter" in readme.read_bytes()) != kept


@pytest.mark.parametrize("edited", [False, True])
def test_examples_follow_the_card_from_repo_to_repo(tmp_path, edited):
    text = render(tmp_path, base_model="me/first-base") + "A note.\n" * edited
    for repo_id in ("me/first", "me/second"):
        text = addressed_to(text, repo_id)
        assert f'from_pretrained("{repo_id}")' in text and f"generate {repo_id} " in text
        assert is_generated(text) != edited
    assert ModelCard(text).data.base_model == "me/first-base"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("---\nlanguage: en\nlicense: apache-2.0\n---\n", "apache-2.0"),
        ('---\r\nlicense: "llama3.2" # note\r\n---\r\n', "llama3.2"),
        ("---\nlicense:\n- mit\n- other\n---\n", "mit"),
        ("---\nlicense: [mit, other]\n---\n", "mit"),
        ("---\nlicense:\nlanguage: en\n---\n", None),
        ("---\nlicense: null\n---\n", None),
        ("---\nlanguage: en\n---\nlicense: mit\n", None),
        ("license: mit\n", None),
        (None, None),
    ],
)
def test_the_licence_is_read(tmp_path, text, expected):
    if text is not None:
        (tmp_path / "README.md").write_bytes(text.encode())
    assert read_card(open_source(tmp_path)).license.get("license") == expected


@pytest.mark.parametrize(
    ("stated", "link"),
    [
        ("https://example.org/terms?v=1,2#use", "https://example.org/terms?v=1,2#use"),
        (">-\n  https://example.org/terms", "https://example.org/terms"),
        ("'./LICENSE' # here", "https://huggingface.co/me/base/blob/{}/LICENSE"),
    ],
)
def test_a_licence_of_its_own_is_carried_over(hub, base, tmp_path, stated, link):
    metadata = f"license: other\nlicense_name: pond-1.0\nlicense_link: {stated}\n"
    (base / "README.md").write_text(f"---\n{metadata}---\n")
    commit = hub.add_repo("me/base", base)
    for source, copy in (("me/base", tmp_path / "a"), (tmp_path / "a", tmp_path / "b")):
        ZeroPoint.from_pretrained(source).save_pretrained(copy)
        card = ModelCard.load(copy / "README.md")
        assert (card.data.license, card.data.license_name) == ("other", "pond-1.0")
        assert card.data.license_link == link.format(commit)
        assert "| Licence of the base model | pond-1.0 |" in card.text


@pytest.mark.parametrize("changed_since", [False, True])
def test_a_card_read_back_gives_the_same_card(tmp_path, changed_since):
    text = render(
        tmp_path,
        base_model="me/base_",
        license={"license": "mit"},
        training={"data": ["a|b.csv", "_c_.csv"], "lr": 2e-5, "note": "x | *y*"},
        changed_since=changed_since,
        evaluation={"loss": 1.23456789, "tokens": 1_234_567},
    )
    assert ("changed after this run" in text) == changed_since
    assert render(tmp_path, **vars(read_card(open_source(tmp_path)))) == text
    (tmp_path / "README.md").write_text(text.replace("1.23457", "0.1"))
    facts = read_card(open_source(tmp_path))
    assert (facts.base_model, facts.training, facts.evaluation) == ("me/base_", {}, {})


def test_a_licence_out_of_reach_is_reported(hub, caplog):
    hub.add_repo("me/base", {"README.md": b"---\nlicense: mit\n---\n"})
    hub.fail("README", 403)
    assert read_card(open_source("me/base")).license == {}
    assert "licence is left out" in caplog.text
    assert read_card(open_source("me/base")).license == {"license": "mit"}


@pytest.mark.parametrize("chats", [True, False])
def test_the_example_runs_and_chats_if_the_model_can(tmp_path, chats):
    model = tiny_model()
    model.tokenizer.chat_template = model.tokenizer.chat_template if chats else None
    model.save_pretrained(tmp_path)
    text = (tmp_path / "README.md").read_text()
    assert ("model.chat(" in text, "zeropoint chat" in text) == (chats, chats)
    code = text.partition("```python")[2].partition("```")[0]
    exec(code.replace("path/to/this/folder", tmp_path.as_posix()), {})
