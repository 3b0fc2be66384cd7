"""The group of subcommands. Each is the function `command` in the file of its name."""

import importlib
import os

import click

from zeropoint.base.checks import command_line
from zeropoint.base.errors import ZeroPointError, printable
from zeropoint.base.launcher import SWITCH, launch
from zeropoint.base.notices import notice
from zeropoint.base.version import __version__
from zeropoint.distributed import world
from zeropoint.distributed.group import ALONE, ProcessGroup

_COMMANDS = [
    "generate",
    "chat",
    "serve",
    "train",
    "finetune",
    "eval",
    "embed",
    "convert",
    "compare",
    "quantize",
    "merge",
    "export",
    "push",
    "info",
]
_ON_ALL_RANKS = ("train", "finetune")


class _Commands(click.Group):
    """Imports only the subcommand that is run, and turns a user's error into one message."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        return importlib.import_module(f"{__package__}.{cmd_name}").command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["command"] = args[0] if args else ""
        try:
            return super().parse_args(ctx, args)
        except click.ClickException as error:
            raise _for_the_user(error) from None

    def invoke(self, ctx: click.Context) -> object:
        ranks = ALONE
        try:
            ranks = _ranks_for(ctx.meta["command"], ctx)
            with ranks.together(), command_line():
                return super().invoke(ctx)
        except (ZeroPointError, OSError, MemoryError, click.ClickException) as error:
            if ranks.rank != 0:  # Rank 0 has the error too, and prints it once.
                ctx.exit(getattr(error, "exit_code", 1))
            raise _for_the_user(error) from None
        except KeyboardInterrupt:
            click.echo(err=True)
            ctx.exit(130)


def _for_the_user(error: Exception) -> click.ClickException:
    """`error` as click shows it: one message, with no traceback and no escape codes."""
    if not isinstance(error, click.ClickException):
        error = click.ClickException(
            "Out of memory. " * isinstance(error, MemoryError) + str(error)
        )
    error.message = printable(error.message)  # type: ignore[misc]
    return error


def _ranks_for(command: str, ctx: click.Context) -> ProcessGroup:
    """Under an MPI launcher, the ranks train together, and leave anything else to rank 0."""
    if command in _ON_ALL_RANKS:
        return world()
    if launch().rank:
        ctx.exit()
    if launch().size != 1:
        notice(f"Only rank 0 runs `{command}`. For a copy on each rank, set {SWITCH}=0.")
        os.environ[SWITCH] = "0"
    return ALONE


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def zeropoint() -> None:
    """Run and fine-tune language models from the Hugging Face Hub, on a CPU."""
