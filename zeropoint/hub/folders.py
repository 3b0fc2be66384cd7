"""Saving a checkpoint so that a kill or a full disk never leaves half of one.

Files are first written to a hidden staging folder. If the target is new, that folder is renamed
to it. Otherwise it is renamed to `.zeropoint-ready` inside the target, and from then on the save
counts as made: its files are moved into place, and if the process dies on the way, the next one
to read or write the folder moves the rest.
"""

import errno
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from os import PathLike
from pathlib import Path

from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError
from zeropoint.hub.layout import (
    ADAPTER_CONFIG,
    BASE_KEY,
    CONFIG,
    FORMAT_KEY,
    checkpoint_files,
    is_checkpoint_file,
    is_tokenizer_file,
)

_STAGING = ".zeropoint-staging-"
_READY = ".zeropoint-ready"
_NAMES = ".zeropoint-files"  # in the ready folder: all of the save's files, moved yet or not


@contextmanager
def staged(folder: str | PathLike[str]) -> Iterator[Path]:
    """Yield an empty folder to write a checkpoint into, and then publish it as `folder`.

    Files of an earlier checkpoint that the new one lacks are removed, and all others stay.
    Files are replaced by renaming, so a link into the Hub's cache is never written through.
    """
    checks.instance("The folder", folder, str | PathLike, "a path")
    try:
        target = checked_path(folder).resolve()
        if target.exists() and not target.is_dir():
            raise ZeroPointError(f"Can't save to {folder}: it is a file. Give a folder.")
        with _staging_folder(target if target.exists() else target.parent) as staging:
            yield staging
            _sync_tree(staging)
            _publish(staging, target)
    except OSError as error:
        raise ZeroPointError(
            f"Could not save to {folder}: {error.strerror or error}. No earlier checkpoint was "
            "lost. Make room or allow writing there, or save to another folder."
        ) from error


@contextmanager
def staged_file(path: str | PathLike[str]) -> Iterator[Path]:
    """Yield a path to write a file to, which then replaces `path`, whole or not at all."""
    checks.instance("The file", path, str | PathLike, "a path")
    try:
        target = checked_path(path).absolute()  # A link, as into the Hub's cache, is replaced.
        with _staging_folder(target.parent) as staging:
            (file := staging / "file").touch()
            mode = file.stat().st_mode  # what the umask allows, which some writers narrow
            yield file
            file.chmod(mode)
            _sync(file)
            file.replace(target)
    except OSError as error:
        raise ZeroPointError(
            f"Could not save to {path}: {error.strerror or error}. No earlier file was lost. Make "
            "room or allow writing there, or save to another path."
        ) from error


def checked_path(path: str | PathLike[str]) -> Path:
    """`path` with its leading ~ replaced. It need not exist, but it must be possible to reach.

    Call this on every folder that a user names, so that later look-ups in it don't raise.
    """
    if "\0" in os.fspath(path):
        raise ZeroPointError(f"The path {os.fspath(path)!r:.80} has a zero byte in it.")
    try:
        expanded = Path(path).expanduser()
        whole = expanded.absolute()
        existing = next(filter(_exists, (whole, *whole.parents)), whole)
        # The system judges a name's length only inside a folder that exists.
        for name in (os.curdir, *whole.relative_to(existing).parts):
            _exists(f"{existing}{os.sep}{name}")
    except RuntimeError:
        raise ZeroPointError(f"The home folder in {path} is unknown. Give the full path.") from None
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise ZeroPointError(f"Can't open {path!s:.200}: {cause}. Check the path.") from error
    return expanded


def _exists(path: str | Path) -> bool:
    """Unlike `Path.exists`, this raises for a path that can't be looked up."""
    try:
        os.stat(path)  # noqa: PTH116 (pathlib drops a final ".", which tests the right to enter)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def checkpoint_version(folder: Path) -> dict[str, tuple[int, int]] | None:
    """A value that changes with each save into `folder`. None while files move into place."""
    with suppress(OSError):
        if not _identity(folder / _READY):
            found = {name: (folder / name).lstat() for name in checkpoint_files(folder)}
            return {name: (stat.st_ino, stat.st_mtime_ns) for name, stat in found.items()}
    return None


def finish_save(folder: Path) -> None:
    """Complete a save into `folder` that was cut short, or wait for one that is ending."""
    ready = folder / _READY
    try:
        while waited_for := _identity(ready):
            with _locked(ready, wait=True):
                if _identity(ready) == waited_for:
                    _move_into_place(folder)
    except OSError as error:
        raise ZeroPointError(
            f"A save to {folder} was cut short, and can't be completed: {error.strerror}. The "
            f"rest of its files are in {ready}. Allow writing there, and try again."
        ) from error


def _identity(ready: Path) -> os.stat_result | None:
    """What tells this ready folder from the next one. None if there is none."""
    with suppress(OSError):
        if not ready.is_symlink():
            return ready.stat()
    return None


@contextmanager
def _staging_folder(home: Path) -> Iterator[Path]:
    """A new folder in `home`, locked while in use. Those left unlocked by a kill are removed."""
    home.mkdir(parents=True, exist_ok=True)
    for leftover in home.glob(f"{_STAGING}*"):
        with suppress(OSError), _locked(leftover, wait=False) as abandoned:
            if abandoned:
                shutil.rmtree(leftover)
    while True:
        staging = _staging_name(home)
        staging.mkdir()
        with _locked(staging, wait=True):
            if not staging.exists():  # Another save took it for a leftover, before the lock.
                continue
            try:
                yield staging
            finally:
                shutil.rmtree(staging, ignore_errors=True)
            return


def _staging_name(home: Path) -> Path:
    return home / f"{_STAGING}{os.urandom(6).hex()}"


def _publish(staging: Path, target: Path) -> None:
    if not target.exists() and _claim(staging, target):
        return
    _check_base_survives(staging, target)
    names = _files_in(staging)
    if any(map(is_checkpoint_file, names)):
        check_config_is_a_models(target)
    if blocked := [name for name in names if (target / name).is_dir()]:
        raise ZeroPointError(f"Can't save to {target}: {blocked[0]} is a folder. Move it away.")
    (staging / _NAMES).write_bytes(os.fsencode("\n".join(names)))
    _sync(staging / _NAMES)
    while not _claim(staging, target / _READY):
        finish_save(target)
    _move_into_place(target)


def _claim(staging: Path, name: Path) -> bool:
    """Rename `staging`, unless another save has just taken that name."""
    try:
        staging.rename(name)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            return False
        raise
    _sync(name.parent)
    return True


def _move_into_place(folder: Path) -> None:
    """Empty the ready folder into `folder`. Safe to run again from any point."""
    ready = folder / _READY
    names = os.fsdecode((ready / _NAMES).read_bytes()).split("\n")
    waiting = [name for name in _files_in(ready) if name != _NAMES]
    old = checkpoint_files(folder) if any(map(is_checkpoint_file, names)) else []
    if not any(map(is_tokenizer_file, names)):  # Then the old tokenizer is the only one.
        old = [name for name in old if not is_tokenizer_file(name)]
    # Configs go first and come back last, so other tools never load a mix of two saves.
    configs = (CONFIG, ADAPTER_CONFIG)
    for name in sorted(old, key=lambda name: name not in configs):
        if name not in names or (name in configs and name in waiting):
            (folder / name).unlink()
    for name in sorted(waiting, key=lambda name: name in configs):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (ready / name).replace(folder / name)
    for changed in {folder, *((folder / name).parent for name in waiting)}:
        _sync(changed)
    shutil.rmtree(ready.rename(_staging_name(folder)), ignore_errors=True)


def _check_base_survives(staging: Path, target: Path) -> None:
    """An adapter replaces the model in its folder, so that must not be its own base."""
    with suppress(FileNotFoundError, ValueError):
        base = json.loads((staging / ADAPTER_CONFIG).read_bytes()).get(BASE_KEY)
        if isinstance(base, str) and base and Path(base).resolve() == target:
            raise ZeroPointError(
                f"Can't save an adapter to {target}: it would replace the base model that it "
                "needs. Save it to another folder, or merge it first."
            )


def check_config_is_a_models(folder: Path) -> None:
    """config.json is a common name, and a project's own must not be lost to a checkpoint."""
    with suppress(OSError, ValueError):
        config = json.loads((folder / CONFIG).read_bytes())
        if config and not (isinstance(config, dict) and {"model_type", FORMAT_KEY} & config.keys()):
            raise ZeroPointError(
                f"Can't save to {folder}: its {CONFIG} is not a model's, and would be lost. Use "
                "another folder."
            )


def _files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def _sync_tree(folder: Path) -> None:
    for path in [*folder.rglob("*"), folder]:
        _sync(path)


def _sync(path: Path) -> None:
    """Wait until `path` is on the disk. Some file systems report a full disk only now."""
    if path.is_dir():
        with suppress(OSError), _opened(path, os.O_RDONLY) as descriptor:  # Not on all systems.
            os.fsync(descriptor)
    else:
        with _opened(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY) as descriptor:
            os.fsync(descriptor)


@contextmanager
def folder_lock(folder: Path, wait: bool) -> Iterator[None]:
    """A lock that ends with the process. Windows has none, and raises ImportError."""
    import fcntl

    with _opened(folder, os.O_RDONLY) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield


@contextmanager
def _locked(folder: Path, wait: bool) -> Iterator[bool]:
    """Hold the folder's lock, and yield whether it was got.

    On a system without such locks it never is, so leftovers stay and saves still work.
    """
    with ExitStack() as stack:
        try:
            stack.enter_context(folder_lock(folder, wait))
            got = True
        except (ImportError, OSError):
            got = False
        yield got


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
