import json
import math
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from tests.hub.samples import save, snapshot
from tests.tiny import run_command
from zeropoint import ZeroPoint, ZeroPointError
from zeropoint.hub.cards import is_generated
from zeropoint.hub.push import check_push, push_folder
from zeropoint.hub.source import open_source
from zeropoint.hub.tensors import TensorFiles

REPO = "me/model"
PLAIN = {".gitattributes", "README.md", "config.json", "model.safetensors"}
OWNERS = {"zerocg/optim.py": b"pass", "README.md": b"# Mine", "optimizer.safetensors": b"theirs"}


@pytest.fixture(autouse=True)
def token(hub):
    return hub.log_in("me")


@pytest.fixture
def run(tmp_path):
    return save(tmp_path / "mon modèle", 1.0, optimizer=True)


def weight(**options):
    return TensorFiles(open_source(REPO, **options)).read("w0")[0]


def writes(hub):
    sent = [line for line in hub.requests if line.startswith(("POST", "PUT"))]
    return [line for line in sent if "validate-yaml" not in line]


def test_one_commit_of_the_models_files_that_hf_downloads(hub, run, tmp_path):
    save(run / "checkpoints" / "step-1")
    for name in ("train.csv", "history.jsonl", ".env", "other.safetensors"):
        (run / name).write_text("private")
    before = snapshot(run)
    info = push_folder(run, REPO, commit_message="First")
    newest, _creation = hub.commits(REPO)
    assert (newest.id, newest.title) == (info.oid, "First")
    assert set(hub.files(REPO)) == PLAIN and snapshot(run) == before

    copy = Path(hub.hf("download", "-q", REPO))
    assert snapshot(copy) == hub.files(REPO)
    assert f'from_pretrained("{REPO}")' in (copy / "README.md").read_text()
    one = Path(hub.hf("download", "-q", f"hf://{REPO}/model.safetensors", "--local-dir", tmp_path))
    assert one.read_bytes() == before["model.safetensors"]

    push_folder(copy, "copy")
    assert b'from_pretrained("me/copy")' in hub.files("me/copy")["README.md"]


def test_pushing_again_removes_what_is_stale(hub, run):
    push_folder(save(run, shards=4, optimizer=True), REPO, with_optimizer=True)
    assert {"optimizer.safetensors", "trainer_state.json"} < set(hub.files(REPO))
    for kind in ({"shards": 2}, {"adapter_of": "me/base"}, {}):
        push_folder(save(run, 2.0, **kind), REPO)
        assert set(hub.files(REPO)) == {".gitattributes", *snapshot(run)}
    assert weight() == 2.0
    assert push_folder(run, REPO).oid == hub.commits(REPO)[0].id
    assert len(hub.commits(REPO)) == 5


def test_the_owners_files_outlast_every_push(hub, run, caplog):
    hub.add_repo(REPO, OWNERS)
    check_push(REPO)
    for value in (1.0, 2.0):
        push_folder(save(run, value), REPO)
        assert weight() == value and OWNERS.items() <= hub.files(REPO).items()
    assert "Keeping the README.md" in caplog.text
    push_folder(run, REPO, overwrite=True)
    changed = {name for name in OWNERS if hub.files(REPO)[name] != OWNERS[name]}
    assert changed == {"README.md"}


@pytest.mark.parametrize("ours_first", [False, True])
@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_foreign_file_is_replaced_only_when_told(hub, run, name, ours_first):
    if ours_first:
        push_folder(run, REPO)
    hub.add_repo(REPO, {name: b"{}"})
    hub.requests.clear()
    for attempt in (lambda: check_push(REPO), lambda: push_folder(run, REPO)):
        with pytest.raises(ZeroPointError, match=f"holds {name}, .*overwrite=True"):
            attempt()
    assert writes(hub) == []
    check_push(REPO, overwrite=True)
    push_folder(run, REPO, overwrite=True)
    push_folder(save(run, 2.0), REPO)
    assert weight() == 2.0


def test_a_gitignore_does_not_drop_the_weights(hub, run):
    hub.add_repo(REPO, {".gitignore": b"*.safetensors\n"})
    push_folder(run, REPO)
    assert weight() == 1.0


def test_an_equal_file_does_not_become_ours(hub, run):
    hub.add_repo(REPO, {"tokenizer.json": b"{}"})
    push_folder(save(run, files={"tokenizer.json": {}}), REPO)
    push_folder(save(run), REPO)
    assert "tokenizer.json" in hub.files(REPO)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("model.safetensors", {"shards": 2}),
        ("adapter_config.json", {}),
        ("config.json", {"adapter_of": "me/base"}),
    ],
)
def test_a_foreign_file_that_would_load_instead_stops_the_push(hub, run, name, kind):
    hub.add_repo(REPO, {name: b"{}"})
    with pytest.raises(ZeroPointError, match=f"holds {name}, .* in place of this checkpoint"):
        push_folder(save(run, **kind), REPO, overwrite=True)
    assert writes(hub) == []


def test_a_card_edited_on_the_hub_is_kept(hub, run):
    push_folder(run, REPO)
    hub.add_repo(REPO, {"README.md": (edited := hub.files(REPO)["README.md"] + b"More.\n")})
    push_folder(save(run, 2.0), REPO)
    assert weight() == 2.0 and hub.files(REPO)["README.md"] == edited


def test_the_users_own_card_can_be_updated(hub, run):
    for text in (b"# One", b"# Two"):
        (run / "README.md").write_bytes(text)
        push_folder(run, REPO)
        assert hub.files(REPO)["README.md"] == text


@pytest.mark.parametrize("kind", [{"shards": 2}, {"adapter_of": "me/base"}])
def test_our_checkpoint_is_known_when_another_tool_uploaded_it(hub, run, kind):
    hub.add_repo(REPO, save(run, **kind))
    push_folder(save(run, 2.0), REPO)
    assert set(hub.files(REPO)) == set(snapshot(run))


def test_branches_and_pull_requests(hub, run):
    push_folder(run, REPO)
    push_folder(save(run, 2.0), REPO, revision="exp/one")
    info = push_folder(save(run, 3.0), REPO, create_pr=True)
    assert [weight(revision=r) for r in ("main", "exp/one", info.pr_revision)] == [1.0, 2.0, 3.0]
    push_folder(save(run, 4.0), REPO, revision=info.pr_revision)
    hub.merge(REPO, info.pr_num)
    assert weight() == 4.0
    push_folder(save(run, 5.0), REPO)
    assert weight() == 5.0
    with pytest.raises(ZeroPointError, match="no such branch"):
        push_folder(run, REPO, revision="refs/pr/9")


def test_a_pull_request_to_anothers_repo(hub, run):
    hub.add_repo("you/model", OWNERS)
    assert push_folder(run, "you/model", create_pr=True).pr_num == 1
    assert hub.files("you/model") == OWNERS


def test_private_never_lands_in_public(hub, run):
    check_push(REPO, private=True)
    assert writes(hub) == [] and not hub.repos
    push_folder(run, REPO, private=True)
    assert hub.repos[REPO].private

    hub.add_repo("me/open", {})
    hub.fail("repos/create", lambda: hub.add_repo("me/raced", {}))
    for repo_id in ("me/open", "me/raced"):
        hub.requests.clear()
        with pytest.raises(ZeroPointError, match="exists and is public"):
            push_folder(save(run, 2.0), repo_id, private=True)
        assert set(writes(hub)) <= {"POST /api/repos/create"}
    with pytest.raises(ZeroPointError, match="exists and is public"):
        check_push("me/open", private=True)


@pytest.mark.parametrize(
    ("prepare", "repo_id", "cause"),
    [
        (lambda hub, patch: patch.delenv("HF_TOKEN"), REPO, "needs a token"),
        (lambda hub, patch: hub.expire_tokens(), REPO, "invalid or has expired"),
        (lambda hub, patch: hub.log_in("me", "read"), REPO, "can only read"),
        (lambda hub, patch: hub.add_repo("you/model", {}), "you/model", "access was denied"),
        (lambda hub, patch: None, "you/model", "only under me"),
        (lambda hub, patch: None, "my model", "A repo id is owner/name"),
        (lambda hub, patch: hub.go_offline(), REPO, "offline mode"),
        (lambda hub, patch: hub.stop(), REPO, "connection to 127.0.0.1 failed"),
    ],
)
def test_the_check_foresees_the_refusal(hub, run, token, monkeypatch, prepare, repo_id, cause):
    prepare(hub, monkeypatch)
    before = set(hub.repos)
    for attempt in (lambda: check_push(repo_id), lambda: push_folder(run, repo_id)):
        with pytest.raises(ZeroPointError, match=cause) as caught:
            attempt()
        assert token not in str(caught.value)
    assert set(writes(hub)) <= {"POST /api/repos/create"} and hub.repos.keys() == before


@pytest.mark.parametrize(
    ("route", "how"),
    [
        ("GET /api/models", 429),
        ("repos/create", 500),
        ("repos/create", "no reply"),
        ("validate-yaml", 502),
        ("PUT /lfs", 503),
        ("/commit/", 500),
        ("/commit/", 429),
        ("/commit/", "no reply"),
    ],
)
def test_a_passing_fault_still_gives_one_commit(hub, run, route, how):
    hub.fail(route, how)
    push_folder(run, REPO)
    assert hub.take_fault(route).how is None
    assert set(hub.files(REPO)) == PLAIN and len(hub.commits(REPO)) == 2


@pytest.mark.parametrize("route", ["whoami", "GET /api/models", "repos/create", "/commit/"])
def test_a_rate_limit_is_waited_out(hub, run, waits, route):
    hub.fail(route, 429, headers={"RateLimit": '"api";r=0;t=6'})
    push_folder(run, "model")
    assert waits == [7] and set(hub.files(REPO)) == PLAIN


def test_whoami_is_asked_only_when_needed(hub, run):
    push_folder(run, REPO)
    check_push(REPO)
    push_folder(save(run, 2.0), REPO)
    assert "GET /api/whoami-v2" not in hub.requests


def test_a_bad_card_is_found_before_weights_are_sent(hub, run):
    push_folder(run, REPO)
    (save(run, 2.0) / "README.md").write_text("---\n[\n---\n")
    hub.requests.clear()
    with pytest.raises(ZeroPointError, match=r"README\.md: the metadata is not valid"):
        push_folder(run, REPO)
    assert writes(hub) == []


@pytest.mark.parametrize("origin", ["you/origin", None])
def test_a_model_pushed_back_is_not_its_own_base(hub, base, tmp_path, origin):
    hub.add_repo("you/origin", base)
    ZeroPoint.from_pretrained(origin or base).push_to_hub(REPO)
    model = ZeroPoint.from_pretrained(REPO)
    model.save_pretrained(tmp_path / "copy")
    for push in (lambda: model.push_to_hub(REPO), lambda: push_folder(tmp_path / "copy", REPO)):
        push()
        card = ModelCard(text := hub.files(REPO)["README.md"].decode())
        assert card.data.base_model == origin and is_generated(text)
        assert ("base_model_relation" in text) == ("| Base model | [you/" in text) == bool(origin)
        assert f"huggingface.co/{REPO}" not in text


def test_named_templates_are_pushed_and_downloaded(hub, run):
    name = "additional_chat_templates/tool_use [1].jinja"
    push_folder(save(run, files={name: "calls"}), REPO)
    source = open_source(REPO)
    assert source.files("additional_chat_templates") == ["tool_use [1].jinja"]
    assert source.read_text(name) == '"calls"'


def test_a_refused_xet_token_says_to_log_in(hub, run):
    pytest.importorskip("hf_xet")
    hub.fail("xet-write-token", 401, times=math.inf)
    xet = {"HF_HUB_DISABLE_XET": "0", "HF_XET_DATA_DEFAULT_CAS_ENDPOINT": hub.url}
    xet["HF_XET_TELEMETRY_ENABLED"] = "false"
    said = run_command("push", run, REPO, succeeds=False, env=hub.env | xet).stderr
    assert "invalid or has expired (401). Log in" in said


def test_a_save_during_a_push_never_publishes_a_mix(hub, run):
    hub.fail("repos/create", lambda: save(run, 2.0))
    with pytest.raises(ZeroPointError, match="while it was being read"):
        push_folder(run, REPO)
    assert set(hub.files(REPO)) == {".gitattributes"}


def test_a_file_committed_meanwhile_is_not_overwritten(hub, run):
    hub.fail("/commit/", lambda: hub.add_repo(REPO, OWNERS))
    push_folder(run, REPO)
    assert weight() == 1.0 and OWNERS.items() <= hub.files(REPO).items()


@pytest.mark.parametrize(
    ("route", "status", "cause"),
    [("/commit/", 500, "Hub is failing"), ("PUT /lfs", 403, "denied"), ("/commit/", 401, "Log in")],
)
def test_a_failed_push_changes_nothing_and_can_be_retried(hub, run, route, status, cause):
    push_folder(run, REPO)
    before = snapshot(save(run, 2.0))
    hub.fail(route, status, times=math.inf)
    with pytest.raises(ZeroPointError, match=f"Could not push to {REPO}: .*{cause}"):
        push_folder(run, REPO)
    assert snapshot(run) == before and weight() == 1.0
    hub.recover()
    push_folder(run, REPO)
    assert weight() == 2.0


def test_no_local_path_goes_up(hub, run, tmp_path, caplog):
    data = str(tmp_path / "secret" / "rows.jsonl")
    files = {
        "trainer_state.json": {"step": 3, "data": [data], "hashes": {data: "ab"}, "on": "me/base"},
        "tokenizer_config.json": {"name_or_path": "C:\\secret\\base", "eos_token": "</s>"},
    }
    save(run, adapter_of=tmp_path / "secret", optimizer=True, files=files)
    push_folder(run, REPO, with_optimizer=True)
    pushed = hub.files(REPO)
    assert not any(b"secret" in content for content in pushed.values())
    state = {"step": 3, "data": ["rows.jsonl"], "hashes": {"rows.jsonl": "ab"}, "on": "me/base"}
    assert json.loads(pushed["trainer_state.json"]) == state
    assert json.loads(pushed["tokenizer_config.json"]) == {"eos_token": "</s>"}
    assert json.loads(pushed["adapter_config.json"]) == {"base_model_name_or_path": None, "r": 8}
    assert "names no base" in caplog.text


def test_a_base_in_the_cache_is_named_by_its_repo(hub, run):
    commit = hub.add_repo("me/base", run)
    push_folder(save(run, adapter_of=open_source("me/base").path("config.json").parent), REPO)
    config = json.loads(hub.files(REPO)["adapter_config.json"])
    assert (config["base_model_name_or_path"], config["revision"]) == ("me/base", commit)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", None, "holds no checkpoint to push"),
        ("config.json", '{"zeropoint_format": 3}', "format 3"),
        ("model.safetensors", "cut", "truncated"),
        ("optimizer.safetensors", None, "has no optimizer.safetensors"),
        ("README.md", "Log in with TOKEN", "README.md holds a Hugging Face token"),
        ("README.md", "---\n[\n---\n", "Invalid metadata in README.md"),
    ],
)
def test_a_bad_folder_is_not_pushed(hub, run, token, name, content, cause):
    (run / name).unlink()
    if content:
        (run / name).write_text(content.replace("TOKEN", token))
    with pytest.raises(ZeroPointError, match=cause):
        push_folder(run, REPO, with_optimizer=True)
    assert writes(hub) == []
