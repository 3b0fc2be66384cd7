"""`zeropoint info`."""

import click
import numpy as np

from zeropoint.api import checkpoint
from zeropoint.api.bert import Bert
from zeropoint.api.language_model import ZeroPoint
from zeropoint.base.errors import listing, printable
from zeropoint.base.machine import free_memory
from zeropoint.base.notices import size_text
from zeropoint.base.threads import thread_count
from zeropoint.base.version import __version__
from zeropoint.cli.options import base_flag, class_of, gguf_flag, source_flags
from zeropoint.kernels.dispatch import backend
from zeropoint.kernels.formats import DTYPES
from zeropoint.models.weights import held_bytes, held_dtype, stored_dtype


@click.command("info")
@click.argument("model", required=False)
@source_flags
@base_flag
@gguf_flag
def command(model: str | None, **where: str | None) -> None:
    """Show the backend and threads, and MODEL's size and memory need. Downloads no weights."""
    free = free_memory()
    facts = {
        "zeropoint": __version__,
        "numpy": np.__version__,
        "backend": backend(),
        "threads": str(thread_count()),
        "free memory": "unknown" if free is None else size_text(free),
    }
    if model is not None:
        facts |= _model_facts(checkpoint.find(model, **where))
    for name, value in facts.items():
        click.echo(f"{name + ':':<22}{printable(value)}")


def _model_facts(found: checkpoint.Checkpoint) -> dict[str, str]:
    config = found.config
    model = checkpoint.init_empty(class_of(config), config, None)
    found.report_unused()
    facts = {
        "model": found.source.name,
        **({"adapter on": found.base.name} if found.adapter else {}),
        "type": model.config["model_type"],
        "parameters": f"{sum(parameter.size for parameter in model.parameters()):,}",
        "context": f"{model.context:,} tokens" if model.context else "no limit",
    }
    # Files from before configs stated a dtype are float32.
    is_stated = config.get("dtype", None) or config.get("torch_dtype", None)
    automatic = held_dtype("auto" if is_stated else "float32", stored_dtype(model.config))
    for name, dtype in DTYPES.items():
        size = size_text(held_bytes(model, dtype))
        facts[f"weights as {name}"] = size + " (auto)" * (dtype == automatic)
    if isinstance(model, Bert):
        facts["head"] = model._spec.pipeline_tag
        return facts | ({"labels": listing(model.labels)} if model.labels else {})
    assert isinstance(model, ZeroPoint)
    cache, length = model.new_cache(), min(model.context or 1000, 1000)
    cache.reserve(length)
    return facts | {"cache": f"{size_text(cache.nbytes)} for {length:,} tokens"}
