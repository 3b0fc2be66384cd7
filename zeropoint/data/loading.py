"""The two ways in: tokenized examples to train a model, and plain texts to train a tokenizer."""

from collections.abc import Iterator
from pathlib import Path

from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.base.notices import notice, size_text
from zeropoint.data.answers import AnswerEncoder
from zeropoint.data.cache import store
from zeropoint.data.columns import Columns
from zeropoint.data.examples import RUNNING_TEXT, Example, Examples
from zeropoint.data.files import Data, Input, find_inputs
from zeropoint.data.records import Text, located, read_records
from zeropoint.data.report import Report, summary
from zeropoint.data.windows import TextEncoder
from zeropoint.text.tokenizer import Tokenizer

_USUAL_COLUMNS = Columns()
_BYTES_WORTH_A_NOTICE = 10_000_000


def load_examples(
    data: Data,
    tokenizer: Tokenizer,
    *,
    seq_len: int,
    columns: Columns = _USUAL_COLUMNS,
    end_token_id: int | None = None,
) -> Examples:
    """Tokenize `data` into examples of at most `seq_len` tokens, and say how it was read.

    `data` is a path, a list of paths, or a list of strings or dicts; docs/data.md has the rules.
    `end_token_id` ends text rows and plain pairs, and is the tokenizer's own by default.
    """
    if seq_len < 2:
        raise ZeroPointError(f"The sequence length must be at least 2, not {seq_len}.")
    inputs, reports = open_inputs(data)
    size = sum(source.stat().st_size for source in inputs if isinstance(source, Path))
    if size >= _BYTES_WORTH_A_NOTICE:
        notice(f"Tokenizing {size_text(size)} of data")
    end_token_id = tokenizer.eos_token_id if end_token_id is None else end_token_id
    examples = store(_tokenize(inputs, reports, columns, tokenizer, seq_len, end_token_id))
    if examples is None:
        raise ZeroPointError(
            f"The data has nothing to learn from.\n{summary(reports)}\n"
            "Check the data, or raise --seq-len if its prompts are too long."
        )
    notice(summary(reports))
    return examples


def read_texts(data: Data, columns: Columns = _USUAL_COLUMNS) -> Iterator[str]:
    """Every text, prompt, answer and message in `data`. Long texts come in several pieces."""
    for source in find_inputs(data)[0]:
        for record in read_records(source, columns, new_report(source)):
            if isinstance(record, Text):
                yield from record.chunks
            else:
                yield from (message["content"] for message in record.messages)


def open_inputs(data: Data) -> tuple[list[Input], list[Report]]:
    """The inputs, and an empty report for each. Files that are passed over get a notice."""
    inputs, passed_over = find_inputs(data)
    if passed_over:
        notice(f"Not read, going by their names: {listing(passed_over)}")
    return inputs, [new_report(source) for source in inputs]


def new_report(source: Input) -> Report:
    """An empty report, under the name that messages call `source`."""
    return Report(str(source) if isinstance(source, Path) else "The list")


def _tokenize(
    inputs: list[Input],
    reports: list[Report],
    columns: Columns,
    tokenizer: Tokenizer,
    seq_len: int,
    end_token_id: int | None,
) -> Iterator[tuple[Example, int]]:
    """Each example with the number of its row. Skipped rows take no number."""
    texts = TextEncoder(tokenizer, seq_len)
    answers = AnswerEncoder(tokenizer, seq_len, end_token_id)
    earlier_rows = 0
    for source, report in zip(inputs, reports, strict=True):
        for record in read_records(source, columns, report):
            is_row = record.place is not None
            if isinstance(record, Text):
                examples = texts.examples(record.chunks, end_token_id if is_row else None)
            else:
                with located(report, record.place):
                    examples = iter(list(answers.examples(record, report)))
            row, targets_before = earlier_rows + report.rows, report.targets
            for example in examples:
                report.targets += example.target_count
                yield example, row if is_row else RUNNING_TEXT
            if report.targets > targets_before:
                report.rows += is_row
            elif isinstance(record, Text) and record.place:
                report.count("skipped for having fewer than two tokens", record.place)
        earlier_rows += report.rows
