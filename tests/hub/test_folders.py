import itertools
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.hub.samples import save, snapshot
from tests.tiny import random_ids, tiny_model
from zeropoint import ZeroPoint, ZeroPointError
from zeropoint.hub.folders import staged
from zeropoint.hub.source import Source, open_source

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork, signals and locks")
REPO = Path(__file__).parents[2]
TOKENIZER = {"tokenizer.json": {}}
KINDS = {
    "single": {"files": TOKENIZER},
    "shards": {"shards": 4, "optimizer": True, "files": TOKENIZER},
    "fewer shards": {"shards": 2, "files": TOKENIZER | {"additional_chat_templates/a.jinja": ""}},
    "adapter": {"adapter_of": "me/base", "files": TOKENIZER},
}


def run(program, *arguments):
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.run(command, cwd=REPO, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(KINDS, 2)))
def test_stale_files_go_and_the_users_stay(tmp_path, old, new):
    mine = {"train.csv": b"text", "my.safetensors": b"x", "checkpoints/config.json": b"{}"}
    folder = save(tmp_path / "mon modèle", 1.0, **KINDS[old])
    for name, content in mine.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    save(folder, 2.0, **KINDS[new])
    assert snapshot(folder) == snapshot(save(tmp_path / "fresh", 2.0, **KINDS[new])) | mine


@pytest.mark.parametrize("exists", [False, True])
def test_a_failed_save_changes_nothing(tmp_path, exists):
    folder = save(tmp_path / "run") if exists else tmp_path / "run"
    before = snapshot(tmp_path)
    with pytest.raises(KeyboardInterrupt), staged(folder) as staging:
        (staging / "config.json").write_text("{}")
        raise KeyboardInterrupt
    assert snapshot(tmp_path) == before and folder.exists() == exists


@posix_only
def test_a_disk_that_takes_no_more_loses_nothing(tmp_path):
    before = snapshot(save(tmp_path))
    program = """
import resource, sys
from tests.hub.samples import save
from zeropoint import ZeroPointError
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
try:
    save(sys.argv[1], 2.0)
except ZeroPointError as error:
    print(error)
"""
    assert f"Could not save to {tmp_path}: File too large" in run(program, tmp_path)
    assert snapshot(tmp_path) == before


# Saves into copies of a folder, each killed one change to the disk later than the last.
KILLED_SAVES = """
import itertools, os, shutil, signal, sys
from pathlib import Path
from tests.hub.samples import save

home = Path(sys.argv[1])
save(home / "new", 2.0, shards=2)
for moment in itertools.count():
    folder = home / "killed" / str(moment) / "run"
    if (home / "old").exists():
        shutil.copytree(home / "old", folder)
    if os.fork() == 0:
        changes = itertools.count()
        def kill(event, arguments):
            if event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.chmod"):
                if next(changes) == moment:
                    os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(kill)
        save(folder, 2.0, shards=2)
        os._exit(0)
    if not os.WIFSIGNALED(os.wait()[1]):
        break
"""


@posix_only
@pytest.mark.parametrize("exists", [False, True])
def test_sigkill_at_every_moment_leaves_the_old_or_the_new(tmp_path, exists):
    def visible(folder):
        return {name: data for name, data in snapshot(folder).items() if name[0] != "."}

    old = snapshot(save(tmp_path / "old", 1.0, optimizer=True)) if exists else {}
    run(KILLED_SAVES, tmp_path)
    new, outcomes = snapshot(tmp_path / "new"), set()
    for home in (tmp_path / "killed").iterdir():
        folder = home / "run"
        # Other tools see one whole checkpoint, or one with no config.
        assert visible(folder) in (old, new) or (exists and "config.json" not in visible(folder))
        if folder.exists():
            open_source(folder)
        assert visible(folder) in (old, new)
        outcomes.add(visible(folder) == new)
        save(folder, 2.0, shards=2)
        assert snapshot(folder) == new and not list(home.rglob(".*"))
    assert outcomes == {False, True}


@posix_only
def test_a_save_in_progress_is_not_taken_for_a_leftover(tmp_path):
    with staged(tmp_path / "a") as staging:
        (staging / "config.json").write_text("{}")
        save(tmp_path / "b")
    assert snapshot(tmp_path / "a") == {"config.json": b"{}"}


@posix_only
def test_racing_saves_leave_one_of_them_whole(tmp_path):
    wholes = [snapshot(save(tmp_path / str(n), n, shards=n)) for n in (1, 2, 4)]
    for _ in range(10):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(lambda n: save(tmp_path / "run", n, shards=n), (1, 2, 4) * 2))
        assert snapshot(tmp_path / "run") in wholes


@pytest.mark.parametrize("name", ["tokenizer.json", "model-00001-of", "model-00002-of"])
def test_a_save_during_a_load_never_gives_a_mix(tmp_path, monkeypatch, name):
    saves = [tiny_model(seed=1)]
    tiny_model(seed=0).save_pretrained(tmp_path, max_shard_size="20KB")
    path = Source.path

    def save_first(source, file):
        if file.startswith(name) and saves:
            saves.pop().save_pretrained(tmp_path, max_shard_size="20KB")
        return path(source, file)

    monkeypatch.setattr(Source, "path", save_first)
    with pytest.raises(ZeroPointError, match=r"saved into .* while it was being read"):
        ZeroPoint.from_pretrained(tmp_path)
    ids = random_ids(1, 3)
    assert (ZeroPoint.from_pretrained(tmp_path)(ids).data == tiny_model(seed=1)(ids).data).all()


def test_links_into_the_cache_are_replaced_not_followed(tmp_path):
    blobs = snapshot(save(tmp_path / "blobs", 1.0))
    (tmp_path / "run").mkdir()
    for name in blobs:
        (tmp_path / "run" / name).symlink_to(tmp_path / "blobs" / name)
    save(tmp_path / "run", 2.0)
    assert snapshot(tmp_path / "blobs") == blobs != snapshot(tmp_path / "run")


def test_an_adapter_never_replaces_its_own_base(tmp_path):
    before = snapshot(save(tmp_path))
    with pytest.raises(ZeroPointError, match="would replace the base model"):
        save(tmp_path, adapter_of=tmp_path)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "cause"),
    [("file", "it is a file"), ("file/run", "Could not save"), (".", "config.json is a folder")],
)
def test_bad_targets(tmp_path, name, cause):
    (tmp_path / "file").touch()
    (tmp_path / "config.json").mkdir()
    with pytest.raises(ZeroPointError, match=cause):
        save(tmp_path / name)
    assert snapshot(tmp_path) == {"file": b""}
