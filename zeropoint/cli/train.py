"""`zeropoint train`."""

from pathlib import Path
from typing import Any

import click

from zeropoint.api import presets
from zeropoint.api.language_model import ZeroPoint
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.notices import notice
from zeropoint.cli.options import PathsCommand, data_flag, training_flags, without
from zeropoint.data import Data
from zeropoint.distributed import world
from zeropoint.distributed.data_parallel import broadcast_checkpoint
from zeropoint.hub.layout import STATE
from zeropoint.hub.source import Source, open_source
from zeropoint.training.config import TrainConfig
from zeropoint.training.finetune import Output, finetune
from zeropoint.training.run_folder import RunFolder


@without("--pair-column")
@click.command("train", cls=PathsCommand)
@data_flag(required=False)
@click.option(
    "--arch",
    type=click.Choice(list(presets.MODEL_TYPES)),
    help="The kind of model.  [default: zeropoint]",
)
@click.option(
    "--preset",
    type=click.Choice(list(presets.PRESETS)),
    help="Its size, and the settings.  [default: tiny]",
)
@click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A JSON file with keys of config.json, to lay over the preset's.",
)
@click.option(
    "--tokenizer",
    metavar="char|bpe|MODEL",
    help="A new tokenizer, or that of a model.  [default: the preset's]",
)
@click.option(
    "--vocab-size", type=int, help="The most tokens in a new tokenizer.  [default: 4096 for bpe]"
)
@training_flags
def command(data: Data | None, val_data: Data | None, **flags: Any) -> None:
    """Train a new model from scratch. Without --data, it learns Python's own manual."""
    design = {
        key: flags.pop(key) for key in ("arch", "preset", "config", "tokenizer", "vocab_size")
    }
    output = Output(
        **{key: flags.pop(key) for key in ("out", "resume", "overwrite", "push", "private")}
    )
    given = TrainConfig.checked(flags)
    if data is None:
        notice("No --data was given, so the text is the manual that comes with Python.")
        data = presets.python_manual()
    preset = presets.PRESETS[design["preset"] or "tiny"]
    with broadcast_checkpoint(world(), lambda: _to_resume(output)) as stored:
        settled = given.over(TrainConfig.stored_in(stored))
        model = None
        if stored and not any(design.values()):
            model = ZeroPoint.from_pretrained(stored.path(STATE).parent)
    if model is None:
        changes = _read_config(design["config"])
        if design["arch"] and "model_type" in changes:
            raise ZeroPointError("Give --arch or a model_type in --config, not both.")
        name = design["tokenizer"] or preset.tokenizer
        tokenizer = presets.find_tokenizer(name, design["vocab_size"], data, settled)
        model = presets.new_model(
            design["arch"] or "zeropoint", preset, changes, tokenizer, settled
        )
    finetune(preset.task(model, data, val_data), given, output)


def _to_resume(output: Output) -> Source | None:
    return RunFolder(output.out).newest() if output.out is not None and output.resume else None


def _read_config(path: Path | None) -> dict[str, Any]:
    return {} if path is None else open_source(path.parent).read_json(path.name) or {}
