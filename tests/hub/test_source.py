import math
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from huggingface_hub import hf_hub_download, snapshot_download

from tests.tiny import random_ids, tiny_model
from zeropoint import ZeroPoint, ZeroPointError
from zeropoint.cli.commands import zeropoint
from zeropoint.hub.layout import MAX_TEXT_BYTES, check_format
from zeropoint.hub.source import open_source

WEIGHTS = bytes(range(256)) * 100
FILES = {"config.json": b'{"a": 1}', "model.safetensors": WEIGHTS, "sub/config.json": b'{"a": 2}'}


@pytest.fixture
def commit(hub):
    return hub.add_repo("me/model", FILES)


def load(name="me/model", **options):
    source = open_source(name, **options)
    assert source.read_json("generation_config.json") is None
    return source.read_json("config.json"), source.path("model.safetensors").read_bytes()


LOADED = ({"a": 1}, WEIGHTS)


def forget_listings(hub):
    """Make the cache as a tool that downloads file by file leaves it."""
    shutil.rmtree(hub.cache / "models--me--model" / "trees")


def test_a_folder_and_a_repo_read_alike(hub, commit, tmp_path):
    folder = tmp_path / "mon modèle"
    for name, content in FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    for name, identity in ((folder, (None, None)), ("me/model", ("me/model", commit))):
        source = open_source(name)
        assert (source.repo_id, source.commit) == identity
        assert load(name) == LOADED
        assert source.contents() == "config.json, model.safetensors, sub/"
        assert source.files("sub") == ["config.json"]
        assert open_source(name, subfolder="sub").read_json("config.json") == {"a": 2}
        with pytest.raises(ZeroPointError, match=r"has no vocab\.txt. Found there: config"):
            source.path("vocab.txt")


def test_files_are_fetched_on_demand_and_from_one_commit(hub, commit):
    source = open_source("me/model")
    assert source.has("model.safetensors") and source.read_json("config.json")
    assert not any("safetensors" in line for line in hub.requests)
    hub.add_repo("me/model", {"model.safetensors": b"newer"})
    assert source.path("model.safetensors").read_bytes() == WEIGHTS
    assert load()[1] == b"newer"


def test_revisions(hub, commit):
    for ref in ("dev", "refs/pr/1"):
        hub.add_repo("me/model", {"model.safetensors": ref.encode()}, revision=ref)
        assert load(revision=ref)[1] == load(revision=ref, local_files_only=True)[1] == ref.encode()
    assert load(revision=commit) == LOADED
    with pytest.raises(ZeroPointError, match="me/model@v9: the repo has no such branch"):
        load(revision="v9")


def test_a_warm_cache_costs_one_request_and_a_commit_hash_none(hub, commit):
    load()
    hub.requests.clear()
    assert load() == LOADED
    assert hub.requests == ["GET /api/models/me/model/revision/main"]
    assert load(revision=commit) == LOADED
    assert len(hub.requests) == 1


@pytest.mark.parametrize(
    ("opening", "unwanted"),
    [
        ("open_source(sys.argv[1])", "httpx2"),
        ("open_source('me/model', local_files_only=True)", "httpx2"),
        ("open_source('me/model')", "huggingface_hub.hf_api"),
    ],
)
def test_slow_imports_wait_until_they_are_needed(hub, commit, opening, unwanted):
    folder = open_source("me/model").path("config.json").parent
    program = (
        "import sys, zeropoint.hub.tensors, zeropoint.hub.cards\n"
        "from zeropoint.hub.source import open_source\n"
        f"assert {opening}.read_json('config.json') and {unwanted!r} not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, folder], env=hub.env, check=True)


def test_progress_goes_to_standard_error(hub):
    program = "from zeropoint.hub.source import *; open_source('me/m').path('model.safetensors')"
    hub.add_repo("me/m", FILES)
    env = hub.env | {"TQDM_POSITION": "-1"}  # Shows the bar without a terminal.
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True)
    assert done.stdout == b"" and b"100%" in done.stderr


OUTAGES = {
    "no network": lambda hub: hub.stop(),
    "server error": lambda hub: hub.fail("", 503, times=math.inf),
    "rate limit": lambda hub: hub.fail("", 429, times=math.inf),
    "forbidden": lambda hub: hub.fail("", 403, times=math.inf),
    "expired token": lambda hub: (hub.log_in(), hub.expire_tokens()),
    "sign-in page": lambda hub: hub.fail("", 200, times=math.inf),
}


@pytest.mark.parametrize(
    ("outage", "cause", "requests"),
    [
        ("no network", "connection to 127.0.0.1 failed", 0),
        ("server error", r"Hub is failing \(503", 4),
        ("rate limit", "limiting requests", 4),
        ("forbidden", "access was denied", 1),
        ("expired token", "invalid or has expired", 1),
        ("sign-in page", "went wrong", 1),
    ],
)
def test_an_outage_is_one_prompt_error(hub, commit, outage, cause, requests):
    OUTAGES[outage](hub)
    with pytest.raises(ZeroPointError, match=f"Could not open me/model: .*{cause}"):
        load()
    assert len(hub.requests) == requests


@pytest.mark.parametrize("outage", OUTAGES)
def test_an_outage_uses_the_cache_and_never_passes_for_absence(hub, commit, outage, caplog):
    load()
    OUTAGES[outage](hub)
    assert load() == LOADED
    assert "Using the cached copy" in caplog.text
    with pytest.raises(ZeroPointError, match=r"sub/config\.json is not in the cache"):
        open_source("me/model").read_json("sub/config.json")
    forget_listings(hub)
    with pytest.raises(ZeroPointError, match=r"doesn't show whether me/model has tokenizer\.json"):
        open_source("me/model").read_json("tokenizer.json")


def test_offline_mode_makes_no_request(hub, commit, caplog):
    load()
    hub.requests.clear()
    hub.go_offline()
    assert load() == LOADED
    assert open_source("me/model").read_text("README.md") is None
    assert not caplog.text
    forget_listings(hub)
    assert open_source("me/model").read_text("README.md") is None
    assert "no record of README.md" in caplog.text
    with pytest.raises(ZeroPointError, match="not in the cache"):
        load("me/other")
    assert hub.requests == []


def test_the_cache_is_shared_with_the_hf_command(hub, commit):
    hub.hf("download", "me/model", "--exclude", "sub/*")
    assert load(local_files_only=True) == LOADED
    with pytest.raises(ZeroPointError, match=r"sub/config\.json of me/model is not in the cache"):
        open_source("me/model", local_files_only=True).read_json("sub/config.json")
    hub.empty_cache()
    load()
    hub.go_offline()
    assert Path(hub.hf("download", "-q", "me/model", "model.safetensors")).read_bytes() == WEIGHTS


def test_cache_dir(hub, commit, tmp_path):
    assert load(cache_dir=tmp_path) == load(cache_dir=tmp_path, local_files_only=True) == LOADED
    assert not hub.cache.exists()


@pytest.mark.parametrize(
    ("pattern", "how"),
    [
        ("GET /api/models", 500),
        ("GET /api/models", 429),
        ("GET /api/models", "no reply"),
        ("GET .*safetensors", 502),
        ("GET .*safetensors", "drop"),
    ],
)
def test_a_passing_fault_is_ridden_out(hub, commit, pattern, how):
    hub.fail(pattern, how)
    assert load() == LOADED
    assert hub.take_fault("GET /api/models/safetensors").how is None


@pytest.mark.parametrize("route", ["GET /api/models", "GET .*safetensors"])
@pytest.mark.parametrize("headers", [{"RateLimit": '"api";r=0;t=6'}, {"Retry-After": "6"}])
def test_a_rate_limit_is_waited_out(hub, commit, waits, route, headers):
    hub.fail(route, 429, headers=headers)
    assert load() == LOADED and waits == [7]


def test_a_cache_with_no_listing_gets_one(hub, commit, caplog):
    for name in ("config.json", "model.safetensors"):
        hf_hub_download("me/model", name)
    load()
    hub.stop()
    assert not open_source("me/model").has("tokenizer.json")
    assert "no record" not in caplog.text


def killed_download(hub):
    program = "from zeropoint import ZeroPoint; ZeroPoint.from_pretrained('me/tiny')"
    hub.fail("GET .*00002-of", lambda: process.kill())
    process = subprocess.Popen([sys.executable, "-c", program], env=hub.env)
    assert process.wait() != 0


def failed_download(hub):
    hub.fail("GET .*00002-of", 500, times=math.inf)
    with pytest.raises(ZeroPointError, match="Hub is failing"):
        ZeroPoint.from_pretrained("me/tiny")


PARTIAL_DOWNLOADS = {
    "info": lambda hub: CliRunner().invoke(zeropoint, ["info", "me/tiny"], catch_exceptions=False),
    "failed": failed_download,
    "killed": killed_download,
    "another tool's card": lambda hub: hf_hub_download("me/tiny", "README.md"),
    "another tool's weights": lambda hub: snapshot_download("me/tiny", ignore_patterns="token*"),
}


@pytest.mark.parametrize("cause", PARTIAL_DOWNLOADS)
def test_a_cached_model_outlives_a_partial_newer_commit(hub, tmp_path, cause, caplog):
    def publish(seed, revision="main"):
        tiny_model(seed=seed).save_pretrained(tmp_path, max_shard_size="20KB")
        hub.add_repo("me/tiny", tmp_path, revision=revision)

    def logits(**options):
        return ZeroPoint.from_pretrained("me/tiny", **options)(random_ids(1, 3)).data.tolist()

    publish(0)
    old = logits()
    publish(1, "dev")
    logits(revision="dev")
    publish(2)
    PARTIAL_DOWNLOADS[cause](hub)
    assert len(list(hub.cache.glob("*/snapshots/*"))) == 3
    assert logits(local_files_only=True) == old
    # Our own downloads leave the ref alone, so other tools find the old commit too.
    assert ("is not whole in the cache" in caplog.text) == cause.startswith("another")
    hub.recover()
    new = logits()
    hub.stop()
    assert logits() == new != old


def test_a_failed_oidc_login_says_to_log_in(hub, commit, monkeypatch):
    monkeypatch.setenv("HF_OIDC_RESOURCE", "me/model")
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)
    with pytest.raises(ZeroPointError, match=r"OIDC failed .*Log in with"):
        load()


def test_a_pickled_source_holds_no_token(hub, commit):
    pickled = pickle.dumps(open_source("me/model", token=(token := hub.add_token())))
    assert token.encode() not in pickled
    assert pickle.loads(pickled).read_json("config.json") == {"a": 1}


def test_a_broken_download_is_not_later_taken_as_whole(hub, commit):
    hub.fail("GET .*safetensors", "drop")
    hub.fail("GET .*safetensors", 500, times=math.inf)
    with pytest.raises(ZeroPointError, match=r"download model\.safetensors from me/model"):
        load()
    with pytest.raises(ZeroPointError):
        load(local_files_only=True)
    hub.recover()
    assert load() == LOADED


@pytest.mark.parametrize(("kind", "cause"), [("private", "it is private"), ("gated", "is gated")])
def test_closed_repos_need_their_token(hub, kind, cause):
    hub.add_repo("me/model", FILES, **{kind: True})
    hub.log_in("me", "read")
    for token in (False, hub.add_token("other")):
        with pytest.raises(ZeroPointError, match=cause):
            load(token=token)
    assert load() == LOADED


def test_errors_never_quote_a_token(hub, commit):
    token = hub.add_token()
    hub.fail("", 403, headers={"X-Error-Message": f"Refused {token}"})
    for given in (token, f"{token}\nx", f"{token}é"):
        with pytest.raises(ZeroPointError) as caught:
            load(token=given)
        assert token not in str(caught.value) and caught.value.__cause__ is None


def test_a_cache_that_cannot_be_written(hub, commit, tmp_path):
    # Permissions don't bind root, so a file stands where a folder is needed.
    (tmp_path / "file").touch()
    with pytest.raises(ZeroPointError, match="HF_HUB_CACHE"):
        load(cache_dir=tmp_path / "file")
    (hub.cache / "models--me--model").mkdir(parents=True)
    for name in ("trees", "refs"):
        (hub.cache / "models--me--model" / name).touch()
    assert load() == LOADED


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("me/absent", {}, "no folder me/absent here. .* no such repo"),
        ("./absent", {}, "There is no folder"),
        (Path("me/model"), {}, "There is no folder"),
        ("a/b/c", {}, "There is no folder"),
        (__file__, {}, "is a file"),
        ("", {}, "Expected a folder or a repo id"),
        (None, {}, "Expected a folder or a repo id"),
        (".", {"subfolder": "absent"}, "has no subfolder absent"),
        ("me/model", {"subfolder": "../up"}, "not a name inside"),
        ("me/model", {"revision": "../up"}, "not a name inside"),
    ],
)
def test_bad_sources(hub, commit, name, options, message):
    with pytest.raises(ZeroPointError, match=message):
        open_source(name, **options)


BAD_JSON = {
    "not valid JSON": b'{"a": ',
    "nested deeper": b"[" * 100_000,
    "JSON object": b"[1]",
    "not UTF-8": "{}".encode("utf-16"),
    "LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
}


@pytest.mark.parametrize("cause", BAD_JSON)
def test_a_malformed_file_is_named(tmp_path, cause):
    (tmp_path / "config.json").write_bytes(BAD_JSON[cause])
    with pytest.raises(ZeroPointError, match=rf"config\.json in .*{cause}"):
        open_source(tmp_path).read_json("config.json")


def test_odd_files(tmp_path):
    (tmp_path / "bom.json").write_bytes(b'\xef\xbb\xbf{"a": 1}')
    (tmp_path / "dangling.json").symlink_to("nowhere")
    with (tmp_path / "huge.json").open("wb") as stream:
        stream.truncate(MAX_TEXT_BYTES + 1)
    source = open_source(tmp_path)
    assert source.read_json("bom.json") == {"a": 1}
    for name, message in (("dangling.json", "Can't read"), ("huge.json", "past the limit")):
        with pytest.raises(ZeroPointError, match=message):
            source.read_json(name)


@pytest.mark.parametrize(
    ("number", "message"), [(3, "format 3.*Upgrade"), *((x, "integer") for x in ("1", 0, True))]
)
def test_only_known_formats_open(number, message):
    check_format({}, "here")
    check_format({"zeropoint_format": 1}, "here")
    with pytest.raises(ZeroPointError, match=f"here.*{message}"):
        check_format({"zeropoint_format": number}, "here")


@pytest.mark.peers
def test_the_cache_is_shared_with_transformers(hub, tmp_path):
    from transformers import AutoModelForCausalLM, GPT2Config

    from zeropoint.hub.tensors import TensorFiles

    def read_everything():
        source = open_source("me/model")
        assert not source.has("adapter_config.json") and source.read_json("config.json")
        assert source.read_json("generation_config.json")
        return TensorFiles(source).read("transformer.wte.weight")

    config = GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=16)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path, max_shard_size="2KB")
    hub.add_repo("me/model", tmp_path)
    ours = read_everything()
    theirs = AutoModelForCausalLM.from_pretrained("me/model", local_files_only=True)
    assert (theirs.transformer.wte.weight.detach().numpy() == ours).all()
    hub.empty_cache()
    AutoModelForCausalLM.from_pretrained("me/model")
    hub.stop()
    assert (read_everything() == ours).all()
