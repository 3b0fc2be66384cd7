"""The public surface as lines of text. `python -m tests.frozen.surface` adds the new ones.

It never removes one: a line of surface.txt is a promise to programs that are already written.
"""

import dataclasses
import inspect
import re
from pathlib import Path
from types import ModuleType

import click

import zeropoint
from zeropoint import nn
from zeropoint.cli.commands import zeropoint as group
from zeropoint.inference.sampling import Keywords
from zeropoint.models.architectures import model_types
from zeropoint.nn.activations import ACTIVATIONS
from zeropoint.nn.keywords import SPELLINGS
from zeropoint.training.config import TrainConfig

FILE = Path(__file__).with_name("surface.txt")
_OPERATOR = re.compile(r"__(len|iter|getitem|array|float|neg|r?(add|sub|mul|truediv|pow))__")


def recorded():
    return set(FILE.read_text(encoding="utf-8").splitlines())


def present():
    return {*_of_module(zeropoint), *_of_commands(), *_of_choices()}


def is_kept(line, lines):
    """Whether `line` is there, perhaps with more optional parameters at its end, or before `**`.

    A command's last argument may also have become optional.
    """
    if re.sub(r"^(\$ zeropoint \w+[ A-Z]*) ([A-Z]+)$", r"\1 [\2]", line) in lines:
        return True
    opening, ending = re.fullmatch(r"(.*?)((?:, \*\*\w+)?\)|)", line).groups()
    more = (
        re.escape(opening) + r"((, |(?<=\())(\*|\w+=(\([^)]*\)|[^,]+)))+" + re.escape(ending or ")")
    )
    return line in lines or any(re.fullmatch(more, x) for x in lines if x.startswith(opening))


def _of_module(module):
    for name in module.__all__:
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if isinstance(value, ModuleType):
            yield from [f"{path} is {value.__name__}"] * (path != value.__name__)
            yield from _of_module(value)
        elif inspect.isclass(value):
            yield from _of_class(path, value)
        else:
            yield path + _signature(value)


def _of_class(path, kind):
    """What it inherits unchanged from one of the public bases below is listed only there."""
    bases = (zeropoint.Model, zeropoint.Tensor, zeropoint.Callback, zeropoint.optim.Optimizer)
    base = next((b for b in (*bases, nn.Module, Exception) if b in kind.__mro__[1:]), object)
    is_made_by_class_methods = kind in (zeropoint.ZeroPoint, zeropoint.Bert)
    yield path if is_made_by_class_methods else path + (_signature(kind.__init__) or "()")
    if base is not object:
        yield f"{path} is a kind of {base.__name__}"
    yield from (f"{path}.{member}" for member in _members(kind) - _members(base))


def _members(kind):
    names = [name for name in dir(kind) if name[0] != "_" or name == "__call__"]
    # An Input has operators only to refuse them.
    operators = filter(_OPERATOR.fullmatch, () if kind is nn.Input else dir(kind))
    return {name + _signature(getattr(kind, name)) for name in names}.union(operators)


def _signature(value):
    """Names, order and defaults, without the annotations."""
    if not (inspect.isfunction(value) or inspect.ismethod(value)):
        return ""
    parameters = inspect.signature(value).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(bare))


def _of_commands():
    context = click.Context(group)
    commands = {f" {n}": group.get_command(context, n) for n in group.list_commands(context)}
    for name, command in {"": group, **commands}.items():
        arguments = [p for p in command.params if isinstance(p, click.Argument)]
        words = [p.name.upper() if p.required else f"[{p.name.upper()}]" for p in arguments]
        yield " ".join([f"$ zeropoint{name}", *words])
        for flag in (p for p in command.params if isinstance(p, click.Option)):
            values = getattr(flag.type, "choices", [flag.type.name.upper() + "..." * flag.multiple])
            for spelling in (*flag.opts, *flag.secondary_opts):
                start, end = f"$ zeropoint{name} {spelling}", " (required)" * flag.required
                yield from [start] if flag.is_flag else (f"{start} {x}{end}" for x in values)


def _of_choices():
    """The strings and keywords that a signature doesn't show."""
    choices = {
        "activation": ACTIVATIONS,
        "initializer": nn.initializers.BY_NAME,
        "loss": nn.losses.BY_NAME,
        "metric": nn.metrics.BY_NAME,
        "spelling": SPELLINGS,
        "model_type": model_types(),
        "keyword of generate": Keywords.__optional_keys__,
        "keyword of finetune": [field.name for field in dataclasses.fields(TrainConfig)],
    }
    return [f"{kind}: {name}" for kind, names in choices.items() for name in names]


if __name__ == "__main__":
    FILE.write_text("".join(f"{line}\n" for line in sorted(recorded() | present())), "utf-8")
