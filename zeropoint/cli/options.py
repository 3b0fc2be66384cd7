"""Flags that several commands share."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click

import zeropoint
from zeropoint.api import checkpoint
from zeropoint.api.kinds import kind_of
from zeropoint.api.pretrained import Pretrained
from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.settings import Settings
from zeropoint.hub.layout import is_gguf
from zeropoint.inference.sampling import Options
from zeropoint.kernels.formats import DTYPES
from zeropoint.models.cache import CACHE_DTYPES
from zeropoint.text.values import from_json

Command = Callable[..., Any]


def together(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """One decorator that adds these flags, in this order."""
    return lambda command: functools.reduce(lambda c, add: add(c), reversed(decorators), command)


def _flag(name: str, kind: type, meaning: str, default: object) -> Callable[[Command], Command]:
    """A flag that is None if left out, as its `default` is settled later. Help shows that."""
    return click.option(name, type=kind, help=f"{meaning}  [default: {default}]")


source_flags = together(
    _flag("--revision", str, "A branch, tag or commit of the repo.", "main"),
    click.option("--subfolder", help="Where in MODEL the checkpoint is."),
)
base_flag = _flag("--base", str, "The model to apply an adapter to.", "the one that it names")
gguf_flag = click.option("--gguf-file", metavar="NAME", help="A GGUF file in MODEL, or in --base.")
loading_flags = together(
    source_flags,
    base_flag,
    gguf_flag,
    click.option(
        "--dtype",
        type=click.Choice(["auto", *DTYPES]),
        default="auto",
        show_default=True,
        help="How weights are held. auto loses nothing.",
    ),
    _flag("--num-slots", int, "The memory size of a slot model.", "the model's"),
)


def without(name: str) -> Callable[[click.Command], click.Command]:
    """Take from a finished command a flag of a shared group, which it has no use for."""

    def drop(command: click.Command) -> click.Command:
        command.params = [flag for flag in command.params if name not in flag.opts]
        return command

    return drop


def class_of(config: Settings) -> type[Pretrained]:
    """The class that runs a config. Only that one is imported."""
    return getattr(zeropoint, kind_of(config).class_name)


def with_model(command: Command) -> Command:
    """Add the argument MODEL and its flags. The command gets `load`, which returns the model.

    `load(ZeroPoint)` insists on that class, and `load()` takes the one that the config calls for.
    """

    @together(click.argument("model"), loading_flags)
    @functools.wraps(command)
    def run(model: str, **flags: Any) -> Any:
        where = {
            key: flags.pop(key, None) for key in ("base", "revision", "subfolder", "gguf_file")
        }
        dtype, num_slots = flags.pop("dtype"), flags.pop("num_slots", None)

        def load(kind: type[Pretrained] | None = None) -> Pretrained:
            found = checkpoint.find(model, **where)
            return (kind or class_of(found.config))._load(found, dtype, num_slots)

        return command(load, **flags)

    return run


def _not_gguf(context: click.Context, flag: click.Parameter, name: str) -> str:
    if is_gguf(name):
        raise click.BadParameter("This writes a folder. For a GGUF file, use `zeropoint export`.")
    return name


def out_folder_flag(meaning: str) -> Callable[[Command], Command]:
    return click.option("--out", required=True, metavar="DIR", callback=_not_gguf, help=meaning)


def _json(context: click.Context, flag: click.Parameter, text: str | None) -> Any:
    try:
        return from_json(text, "value")
    except ZeroPointError as error:
        advice = f'Give the JSON text itself; for a file, {flag.opts[0]} "$(cat FILE)".'
        raise click.BadParameter(f"{error} {advice}") from None


def json_flag(name: str, meaning: str) -> Callable[[Command], Command]:
    return click.option(name, metavar="JSON", callback=_json, help=meaning)


def _variables(context: click.Context, flag: click.Parameter, text: str | None) -> Any:
    variables = _json(context, flag, text)
    checks.instance("chat_template_kwargs", variables, dict | None, "a JSON object")
    return variables


variables_flag = click.option(
    "--chat-template-kwargs",
    metavar="JSON",
    callback=_variables,
    help="Variables for the chat template.",
)


def _choices(context: click.Context, flag: click.Parameter, texts: tuple[str, ...]) -> Any:
    is_list = len(texts) == 1 and texts[0].lstrip().startswith("[")
    return _json(context, flag, texts[0]) if is_list else list(texts) or None


def _generation_flag(name: str, kind: type, meaning: str) -> Callable[[Command], Command]:
    field = "usual_new_tokens" if name == "--max-new-tokens" else name[2:].replace("-", "_")
    return _flag(name, kind, meaning, f"the model's, or {getattr(Options, field):g}")


generation_flags = together(
    _generation_flag("--max-new-tokens", int, "Stop after this many tokens."),
    _generation_flag("--min-new-tokens", int, "Allow no end token before this many."),
    click.option(
        "--do-sample/--no-do-sample",
        default=None,
        help="Sample, or take the likeliest.  [default: the model's, or the likeliest]",
    ),
    _generation_flag("--temperature", float, "If given, 0 is greedy and above 0 samples."),
    _generation_flag("--top-k", int, "Sample among this many likeliest tokens; 0 is all."),
    _generation_flag("--top-p", float, "Sample among the likeliest with this total share."),
    _generation_flag("--min-p", float, "Drop tokens below this share of the likeliest's."),
    _generation_flag("--repetition-penalty", float, "Above 1 discourages earlier tokens."),
    click.option(
        "--stop",
        multiple=True,
        callback=lambda context, flag, stops: [s.replace(r"\n", "\n") for s in stops] or None,
        help=r"End before this text, in which \n is a line break. May be repeated.",
    ),
    _flag("--seed", int, "Makes sampling repeatable.", "a new one each time"),
    click.option(
        "--cache-dtype",
        type=click.Choice(CACHE_DTYPES),
        help="How the cache holds keys and values.  [default: float32]",
    ),
    _flag("--presence-penalty", float, "Is taken off the logit of each token so far written.", 0),
    _flag("--frequency-penalty", float, "The same, for each time that it was written.", 0),
    json_flag("--logit-bias", 'What to add to some ids\' logits, such as {"42": -100}.'),
    json_flag("--json-schema", "Write JSON that matches this schema."),
    click.option("--regex", metavar="PATTERN", help="Write text that matches this, all of it."),
    click.option(
        "--choices",
        metavar="TEXT",
        multiple=True,
        callback=_choices,
        help="Write one of these. Repeat the flag, or give a JSON list.",
    ),
    click.option(
        "--speculate",
        is_flag=True,
        default=None,
        help="Read ahead where the text repeats itself: the same text, and faster for edits.",
    ),
)


def check_options(options: Mapping[str, Any]) -> None:
    """Check the `generation_flags` before the model loads: a bad one shouldn't cost a download."""
    if constraint := Options.settle(options, {}).constraint:
        from zeropoint.inference.constraints import grammar_of

        grammar_of(**constraint)


def paths_flag(name: str, required: bool, meaning: str) -> Callable[[Command], Command]:
    return click.option(
        name,
        metavar="PATH...",
        type=click.Path(path_type=Path),
        multiple=True,
        required=required,
        callback=lambda context, flag, value: list(value) or None,
        help=meaning,
    )


def data_flag(required: bool = True) -> Callable[[Command], Command]:
    """--data, for a PathsCommand."""
    return paths_flag(
        "--data",
        required,
        "Text, JSONL, CSV or Parquet files, folders, or hf://datasets/OWNER/NAME.",
    )


encoding_flag = click.option(
    "--encoding",
    metavar="NAME",
    help="That of the data files, such as cp1251.  [default: UTF-8, -16, -32 or Windows-1252]",
)

_PRESETS = "for train, the preset's"

reading_flags = together(
    _flag(
        "--seq-len",
        int,
        "The most tokens in an example.",
        f"512, or 128 for masked words, within the context; {_PRESETS}",
    ),
    _flag(
        "--batch-size",
        int,
        "Examples in a batch, over all threads.",
        f"4, or 32 for BERT and 16 for masked words; {_PRESETS}",
    ),
    _flag("--text-column", str, "The column of plain text.", "text"),
    _flag("--prompt-column", str, "The column of prompts.", "prompt, or a name like it"),
    _flag("--completion-column", str, "The column of answers.", "completion, or a name like it"),
    click.option("--pair-column", help="The column of each pair's second text, for a BERT model."),
    click.option("--label-column", help="The column of classes, for a BERT classifier."),
    encoding_flag,
)


def _required_unless_dry_run(context: click.Context, flag: click.Parameter, value: Any) -> Any:
    if value is None and not context.params.get("dry_run"):
        raise click.MissingParameter(ctx=context, param=flag)
    return value


training_flags = together(
    click.option(
        "--out",
        required=True,
        default=lambda: None,
        callback=_required_unless_dry_run,
        metavar="DIR",
        help="The folder for the results. A dry run needs none.",
    ),
    click.option(
        "--dry-run",
        is_flag=True,
        is_eager=True,
        help="Show some examples, with what is learned marked, and stop.",
    ),
    _flag("--steps", int, "How many updates to make.", f"by --epochs; {_PRESETS}"),
    _flag("--epochs", int, "Or how many times to read the data.", "1, or up to 10 of a small file"),
    reading_flags,
    _flag("--accumulate", int, "Batches in an update.", 1),
    _flag(
        "--lr",
        float,
        "The highest learning rate.",
        f"0.0001, or 0.001 with LoRA; for BERT, by its width; {_PRESETS}",
    ),
    _flag("--optimizer", str, "adamw, sgd, or another of zeropoint.optim.", "adamw"),
    _flag("--weight-decay", float, "Decoupled decay of the matrices.", f"0; {_PRESETS}"),
    _flag("--schedule", str, "How the rate falls: cosine or linear.", "cosine"),
    click.option(
        "--recompute",
        is_flag=True,
        default=None,
        help="Trade time for memory.  [default: if the run wouldn't fit otherwise]",
    ),
    _flag("--seed", int, "Fixes the shuffling, dropout and new weights.", 0),
    paths_flag("--val-data", False, "Files to validate on."),
    _flag(
        "--val-fraction",
        float,
        "Or the share of --data to hold out.",
        "0.05, up to 200 examples",
    ),
    _flag(
        "--save-every",
        int,
        "Steps between checkpoints and validations.",
        f"100, or 200 for BERT; {_PRESETS}",
    ),
    click.option("--resume", is_flag=True, help="Continue from the newest checkpoint."),
    click.option("--overwrite", is_flag=True, help="Replace the model or run that is in DIR."),
    click.option("--push", metavar="REPO", help="Publish the result on the Hub."),
    click.option("--private", is_flag=True, default=None, help="Insist on a private repo."),
)


class PathsCommand(click.Command):
    """Click takes one value for each use of a flag, so this repeats the flag before the rest."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        lists = [name for p in self.params if p.metavar == "PATH..." for name in p.opts]
        spelled: list[str] = []
        flag = ""
        for word in args:
            if word.startswith("-"):
                flag = word.partition("=")[0]
            elif flag in lists and spelled[-1] != flag:
                spelled.append(flag)
            spelled.append(word)
        has_lists = len(spelled) > len(args)
        try:
            return super().parse_args(ctx, spelled)
        except click.MissingParameter as error:
            if has_lists and isinstance(error.param, click.Argument):
                name = error.param.human_readable_name
                advice = f"Put {name} first: the words after {' or '.join(lists)} are all paths."
                raise click.MissingParameter(advice, ctx, error.param) from None
            raise
