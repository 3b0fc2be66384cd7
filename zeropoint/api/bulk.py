"""Asking a model every row of some data: writing the answers to a file, or counting right ones."""

import functools
import hashlib
import itertools
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout
from tqdm import tqdm

from zeropoint.api.language_model import ZeroPoint
from zeropoint.base.checks import option
from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.base.notices import notice
from zeropoint.data.columns import Columns
from zeropoint.data.files import Dataset
from zeropoint.data.questions import Question, read_answered, read_questions
from zeropoint.data.report import counted
from zeropoint.hub.folders import checked_path, staged_file
from zeropoint.inference.generation import in_order
from zeropoint.inference.replies import CUT_SHORT, Reply
from zeropoint.inference.sampling import Keywords
from zeropoint.text.messages import Message, split_reasoning
from zeropoint.text.values import json_text

_SPEED_ONLY = ("batch_size", "speculate")


def answers(
    model: ZeroPoint,
    questions: Iterable[Question],
    keywords: Keywords,
    variables: Mapping[str, Any] | None,
    first: int = 0,
) -> Iterator[tuple[Question, Reply | ZeroPointError]]:
    """Each question with its reply, or with why it has none. `first` counts any that came before.

    A prompt is put to the model as training would have put it. A row's own variables for the
    template outrank `variables`.
    """
    replier = functools.cache(lambda ends: model._replier(keywords, None, ends))
    options, tokenizer = replier(()).options, model._require_tokenizer()
    pending: deque[tuple[Question, Reply | ZeroPointError]] = deque()

    def reply_to(question: Question, index: int) -> Reply:
        if isinstance(asked := question.asked, ZeroPointError):
            raise asked
        if isinstance(asked, str):
            prompt = model._prompter().text(asked)
        elif asked.is_raw or (asked.is_pair and not tokenizer.has_chat_template(asked.tools)):
            prompt = model._prompter().text("\n\n".join(m["content"] for m in asked.messages))
        else:
            merged = {**(variables or {}), **(asked.variables or {})}
            prompt = model._prompter(asked.tools, merged).chat(asked.messages)
        return replier(tuple(prompt.ends_of_turn or ())).reply(prompt, index)

    def replies() -> Iterator[Reply]:
        for index, question in enumerate(questions, first):
            try:
                reply = reply_to(question, index)
            except ZeroPointError as error:
                pending.append((question, error))
            else:
                pending.append((question, reply))
                yield reply

    engine = model._engine(options.batch_size, options.cache_dtype, remembers=False)
    cut = 0
    for finished in in_order(engine, replies(), raises=False):
        while pending[0][1] is not finished:
            yield pending.popleft()
        request = finished.request
        cut += request.ended_by in CUT_SHORT and not request.is_constrained
        error = request.error
        yield pending.popleft()[0], error if isinstance(error, ZeroPointError) else finished
    yield from pending
    if cut:
        notice(f"{counted(cut, 'answer')} reached the limit of {option('max_new_tokens')}.")


def exact_match(
    model: ZeroPoint,
    data: Dataset,
    columns: Columns,
    keywords: Keywords,
    variables: Mapping[str, Any] | None,
) -> float:
    """The share of last answers that the model writes exactly, but for spaces at their ends.

    Unless `keywords` ask for sampling, the likeliest tokens are taken, whatever the model's config.
    """
    keywords = keywords | {"do_sample": bool(keywords.get("do_sample"))}
    total, wanted = sum(1 for _ in read_answered(data, columns)), deque[Message]()
    if not total:
        raise ZeroPointError(f"{option('exact_match')} needs pairs or chats that have answers.")

    def questions() -> Iterator[Question]:
        for question, answer in read_answered(data, columns):
            wanted.append(answer)
            yield question

    right, faults = 0, _Faults("counted as wrong")
    for question, reply in _progress(answers(model, questions(), keywords, variables), total):
        answer = wanted.popleft()
        if isinstance(reply, ZeroPointError):
            faults.add(question, reply)
            continue
        found, calls = (
            reply.completion(),
            [call["function"] for call in answer.get("tool_calls", ())],
        )
        is_alike = found.text.strip() == split_reasoning(answer["content"])[1].strip()
        right += is_alike and found.tool_calls == [(x["name"], x["arguments"]) for x in calls]
    faults.report(total)
    return right / total


def count_questions(data: Dataset, columns: Columns) -> int:
    """Read all the rows, so that a fault in a file shows before any work."""
    total, faults, is_plain = 0, _Faults("with no prompt"), False
    for question in read_questions(data, columns):
        total, is_plain = total + 1, is_plain or isinstance(question.asked, str)
        if isinstance(question.asked, ZeroPointError):
            faults.add(question, question.asked)
    if not total:
        raise ZeroPointError("The data has no rows.")
    if faults.count == total:
        faults.report(total)
    if is_plain and not columns.text:
        asking = option("prompt_column", "text")
        notice(f"The column 'text' is continued as plain text. To ask it as a chat, give {asking}.")
    return total


def write_answers(
    model: ZeroPoint,
    data: Dataset,
    columns: Columns,
    keywords: Keywords,
    variables: Mapping[str, Any] | None,
    total: int,
    out: Path,
    overwrite: bool,
) -> None:
    """Write each of the `total` rows to `out` with its `output`, after those that it has."""
    given = {**keywords, "text_column": columns.text, "prompt_column": columns.prompt}
    given |= {"chat_template_kwargs": variables}
    settings = {key: x for key, x in given.items() if x is not None and key not in _SPEED_ONLY}
    tokenizer = model._replier(keywords).tokenizer  # A bad option must not cost the file's rows.
    templates = tokenizer.chat_template, tokenizer.named_templates
    settings["model"] = model._origin(), model.generation_config, templates
    faults = _Faults("with an output of null")
    with _resumable(checked_path(out), settings, overwrite) as file:
        if done := _count_written(file, read_questions(data, columns), out):
            again = option("overwrite", True)
            notice(f"{out} has {done:,} of the {total:,} rows already. {again} starts again.")
        questions = itertools.islice(read_questions(data, columns), done, None)
        replies = answers(model, questions, keywords, variables, done)
        for question, reply in _progress(replies, total, done):
            row = _kept(question.values)
            if isinstance(reply, ZeroPointError):
                faults.add(question, reply)
                row |= {"output": None, "output_error": str(reply)}
            else:
                row["output"] = reply.text
                if reply.breaks_constraint:
                    row["output_error"] = f"It was cut short by {option('max_new_tokens')}."
            file.write(_line(row))
            file.flush()
    faults.report(total)
    notice(f"Saved {counted(total, 'row')} in {out}.")


def _kept(values: Mapping[str, Any]) -> dict[str, Any]:
    """A row's values, where one that has a name of ours is moved aside, as to original_output."""
    row = dict(values)
    for ours in "output", "output_error":
        if ours in row:
            names = (f"{'original_' * count}{ours}" for count in itertools.count(1))
            row[next(name for name in names if name not in row)] = row.pop(ours)
    return row


def _line(row: Mapping[str, Any]) -> bytes:
    return f"{json_text(row)}\n".encode(errors="backslashreplace")  # which JSON reads back


def _count_written(file: IO[bytes], questions: Iterator[Question], out: Path) -> int:
    """Count the rows that `file` has, and cut off one that a kill left unfinished."""
    done = end = 0
    file.seek(0)
    for line in file:
        question, is_whole = next(questions, None), line.endswith(b"\n")
        opening = b"" if question is None else _opening(question)
        if not opening or not line.startswith(opening if is_whole else opening[: len(line)]):
            raise ZeroPointError(
                f"Line {done + 1} of {out} is not that row of the data with an output, so the run "
                f"can't go on there. Name another file, or give {option('overwrite', True)}."
            )
        if is_whole:
            done, end = done + 1, end + len(line)
    file.truncate(end)
    return done


def _opening(question: Question) -> bytes:
    """How a row's line begins, up to its output."""
    return _line(_kept(question.values) | {"output": 0}).removesuffix(b"0}\n")


@contextmanager
def _resumable(out: Path, settings: Mapping[str, Any], overwrite: bool) -> Iterator[IO[bytes]]:
    """`out`, to append to. A file beside it holds hashes of the settings that wrote it."""
    notes, lock = (out.with_name(f".{out.name}.{ending}") for ending in ("settings", "lock"))
    hashes = {key: hashlib.sha256(repr(x).encode()).hexdigest()[:16] for key, x in settings.items()}
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock, timeout=0), out.open("a+b") as file:
            if overwrite:
                file.truncate(0)
            elif out.stat().st_size and notes.exists():
                then = dict(line.partition(" ")[::2] for line in notes.read_text().splitlines())
                changed = [key for key in then | hashes if then.get(key) != hashes.get(key)]
                if names := listing(key if key == "model" else option(key) for key in changed):
                    raise ZeroPointError(
                        f"{out} was written with another {names}. Repeat its command, or "
                        f"give {option('overwrite', True)} to start again."
                    )
            with staged_file(notes) as staging:
                staging.write_text("".join(f"{key} {value}\n" for key, value in hashes.items()))
            yield file
            os.fsync(file.fileno())
    except Timeout:
        raise ZeroPointError(f"Another run is writing to {out}. Name another file.") from None
    except OSError as error:
        raise ZeroPointError(
            f"Can't write {out}: {error.strerror or error}. Its rows so far are kept: make room or "
            "allow writing, and repeat the command."
        ) from error


def _progress(items: Iterable[Any], total: int, done: int = 0) -> Iterator[Any]:
    pause = 0.2 if sys.stderr.isatty() else 20  # A log needs only a few lines.
    with tqdm(items, total=total, initial=done, unit=" rows", mininterval=pause, miniters=1) as bar:
        yield from bar


class _Faults:
    """The rows that got no answer. If that is all of them, it is an error."""

    def __init__(self, fate: str) -> None:
        self.count, self._fate, self._first = 0, fate, ""

    def add(self, question: Question, error: ZeroPointError) -> None:
        self.count, self._first = self.count + 1, self._first or f"{question.place}: {error}"

    def report(self, total: int) -> None:
        if self.count == total:
            raise ZeroPointError(f"No row can be answered. {self._first}")
        if self.count:
            notice(f"{counted(self.count, 'row')} {self._fate}. The first is {self._first}")
