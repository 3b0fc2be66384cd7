"""What a push sends: a checkpoint's files, checked and fit to be published."""

from os import PathLike
from pathlib import Path

from zeropoint.base.errors import ZeroPointError, holds_token
from zeropoint.hub.layout import (
    ADAPTER_BASE,
    ADAPTER_CONFIG,
    CARD,
    CONFIG,
    STATE,
    checkpoint_files,
    is_resume_file,
)
from zeropoint.hub.privacy import public_json
from zeropoint.hub.source import Source, open_source
from zeropoint.hub.tensors import TensorFiles

# By name in the repo: where tensors are on disk, or the bytes of a text file.
Upload = dict[str, Path | bytes]


def gather(folder: str | PathLike[str], with_optimizer: bool) -> Upload:
    """The checkpoint in `folder` and its card, if it is whole. Nothing else there is taken."""
    source = open_source(Path(folder))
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
    public = may_hold_paths and public_json(name, source.read_json(name) or {})
    return public or (source.read_text(name) or "").encode()
