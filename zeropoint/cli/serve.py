"""`zeropoint serve`."""

import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from zeropoint.api import checkpoint
from zeropoint.api.language_model import ZeroPoint
from zeropoint.api.pretrained import Pretrained
from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.base.notices import notice
from zeropoint.base.optional import require
from zeropoint.cli.options import class_of, loading_flags
from zeropoint.models.cache import CACHE_DTYPES


@click.command("serve")
@click.argument("names", metavar="MODEL...", nargs=-1, required=True)
@loading_flags
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    show_default=True,
    help="0 takes a free one.",
)
@click.option(
    "--api-key",
    metavar="KEY",
    envvar="ZEROPOINT_API_KEY",
    show_envvar=True,
    help="What clients must send as their key.",
)
@click.option(
    "--allow-host",
    metavar="NAME",
    multiple=True,
    help="A name by which clients reach this machine, or * for any. May be repeated.",
)
@click.option(
    "--allow-origin",
    metavar="URL",
    multiple=True,
    help="A site whose pages may call the server, or * for any. May be repeated.",
)
@click.option(
    "--max-queue",
    type=click.IntRange(1),
    default=256,
    show_default=True,
    help="The most sequences that wait or run.",
)
@click.option(
    "--batch-size",
    type=click.IntRange(1, 4096),
    help="The most that run at once on a model.  [default: 32, or as many as fit in memory]",
)
@click.option(
    "--cache-dtype",
    type=click.Choice(CACHE_DTYPES),
    default="float32",
    show_default=True,
    help="How the cache holds keys and values.",
)
def command(
    names: Sequence[str],
    host: str,
    port: int,
    api_key: str | None,
    allow_host: Sequence[str],
    allow_origin: Sequence[str],
    max_queue: int,
    batch_size: int | None,
    cache_dtype: str,
    **loading: Any,
) -> None:
    """Serve OpenAI's API for each MODEL, under the name that is typed here.

    Adapters of one base share its weights.
    """
    for package in "starlette", "uvicorn":
        require(package, "Serving")
    from zeropoint.server import app, guards, models

    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise ZeroPointError("--api-key can't be empty, or begin or end with a space.")
    if repeated := {name for name in names if names.count(name) > 1}:
        raise ZeroPointError(f"{listing(repeated)} is given twice.")
    with app.listen(host, port) as listener:  # A port in use shouldn't cost a download.
        address, port = listener.getsockname()[:2]
        if api_key is None and not guards.is_loopback(address):
            notice(
                f"Warning: with no --api-key, anyone who can reach {address} can use the models."
            )
        served = models.Models(*_load(names, **loading), batch_size, cache_dtype)
        served.warm_up()
        origins = [origin.rstrip("/") for origin in allow_origin]
        server = app.new_server(
            served, guards.Access(api_key, [host, *allow_host], origins), max_queue
        )
        # uvicorn drains at this signal, and then raises it again. That is a clean end.
        usual = signal.signal(signal.SIGTERM, server.handle_exit)
        try:
            address = f"[{address}]" if ":" in address else address
            notice(f"Serving {listing(names, len(names))} at http://{address}:{port}/v1")
            server.run([listener])
        finally:
            signal.signal(signal.SIGTERM, usual)


def _load(
    names: Sequence[str], dtype: str, num_slots: int | None, **where: Any
) -> tuple[dict[str, Pretrained], dict[str, ZeroPoint]]:
    """Each model by its name, and for those that share the weights of another, that one."""
    checkpoints = {name: checkpoint.find(name, **where) for name in names}
    models: dict[str, Pretrained] = {}
    bases: dict[str, ZeroPoint] = {}
    loaded: dict[object, Pretrained] = {}
    for name in sorted(names, key=lambda name: checkpoints[name].adapter is not None):
        found = checkpoints[name]
        found.set_num_slots(num_slots)
        place = found.base.commit or Path(found.base.name).resolve()
        weights = place, found.subfolder, found.base.gguf_file, found.config.values.get("num_slots")
        if found.adapter and isinstance(base := loaded.get(weights), ZeroPoint):
            models[name], bases[name] = base._adapted(found), base
        else:
            models[name] = loaded[weights] = class_of(found.config)._load(found, dtype, num_slots)
    return {name: models[name] for name in names}, bases
