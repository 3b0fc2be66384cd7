"""What a push sends: a checkpoint's files, checked, and with no token or local path in them."""

import json
import re
from pathlib import Path
from typing import Any

from zeropoint.base.errors import ZeroPointError, holds_token
from zeropoint.base.notices import notice
from zeropoint.hub.cards import is_local_path, without_paths
from zeropoint.hub.layout import (
    ADAPTER_BASE,
    ADAPTER_CONFIG,
    BASE_KEY,
    CARD,
    CONFIG,
    STATE,
    checkpoint_files,
    is_resume_file,
)
from zeropoint.hub.source import Source
from zeropoint.hub.tensors import TensorFiles

# By name in the repo: where tensors are on disk, or the bytes of a text file.
Upload = dict[str, Path | bytes]

_PATH_KEY = re.compile(r".*(name_or_path|_file|_dir)")
_CACHED_MODEL = re.compile(r"models--([\w.-]+)[/\\]snapshots[/\\]([0-9a-f]{40})[/\\]?$")


def gather(source: Source, with_optimizer: bool) -> Upload:
    """The checkpoint in a folder and its card, if it is whole. Nothing else there is taken."""
    _check_whole(source, with_optimizer)
    names = checkpoint_files(Path(source.name)) + [CARD] * source.has(CARD)
    return {
        name: _content(source, name) for name in names if with_optimizer or not is_resume_file(name)
    }


def check_no_token(upload: Upload, token: str) -> None:
    """Refuse text that holds the user's `token`, or anything shaped like one."""
    for name, content in upload.items():
        text = content.decode() if isinstance(content, bytes) else ""
        # A very short token, as a private Hub may issue, would be found in any vocabulary.
        if holds_token(text) or (len(token) >= 16 and token in text):
            raise ZeroPointError(
                f"{name} holds a Hugging Face token, so nothing was pushed. Take it out first."
            )


def _check_whole(source: Source, with_optimizer: bool) -> None:
    config = next(filter(source.has, (CONFIG, ADAPTER_CONFIG)), None)
    if config is None:
        raise ZeroPointError(
            f"{source.name} holds no checkpoint to push: it has no {CONFIG} or {ADAPTER_CONFIG}. "
            f"Found there: {source.contents()}."
        )
    for name in (config, ADAPTER_BASE):
        source.read_json(name)  # This refuses a later format, whose files we may not all know.
    TensorFiles(source, "model" if config == CONFIG else "adapter_model")
    if with_optimizer:
        TensorFiles(source, "optimizer")


def _content(source: Source, name: str) -> Path | bytes:
    if name.endswith(".safetensors"):
        return source.path(name)
    # An index and a vocabulary hold no paths, but may hold what looks like one.
    may_hold_paths = name.endswith(("config.json", STATE))
    public = may_hold_paths and _public_json(name, source.read_json(name) or {})
    return public or (source.read_text(name) or "").encode()


def _public_json(file: str, content: dict[str, Any]) -> bytes | None:
    """What to publish in place of a checkpoint's JSON `file`, or None if it can go as it is."""
    if file == STATE:
        public = without_paths(content)
    else:
        # Elsewhere in a config, a slash can be part of a token, a label or a template.
        public = {
            key: value
            for key, value in content.items()
            if not (_PATH_KEY.fullmatch(key) and isinstance(value, str) and is_local_path(value))
        }
    if isinstance(base := content.get(BASE_KEY), str) and is_local_path(base):
        public |= _public_base(base)
    return None if public == content else f"{json.dumps(public, indent=2)}\n".encode()


def _public_base(folder: str) -> dict[str, str | None]:
    if cached := _CACHED_MODEL.search(folder):
        return {BASE_KEY: cached[1].replace("--", "/"), "revision": cached[2]}
    notice(
        f"The adapter's base model is the folder {folder}, so the pushed copy names no base. For "
        f"others to load it, push the base and set {BASE_KEY} to its repo id, or merge the adapter."
    )
    return {BASE_KEY: None}
