"""The ways in: tokenized examples to train a model, and plain texts for all else."""

from collections.abc import Iterator

from zeropoint.base.checks import option
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.notices import notice, size_text
from zeropoint.data.answers import AnswerEncoder
from zeropoint.data.columns import Columns
from zeropoint.data.examples import RUNNING_TEXT, Example, Examples, store
from zeropoint.data.files import Data, Input, open_inputs
from zeropoint.data.preferences import preference_examples
from zeropoint.data.records import Conversation, Preference, Text, read_preferences, read_records
from zeropoint.data.report import Report, located, summary
from zeropoint.data.windows import TextEncoder
from zeropoint.text.tokenizer import Tokenizer

_USUAL_COLUMNS = Columns()
_BYTES_WORTH_A_NOTICE = 10_000_000
_ROWS_OF_A_KIND = 20  # are remembered, as some may be held out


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
    size = sum(source.path.stat().st_size for source in inputs if not isinstance(source, list))
    if size >= _BYTES_WORTH_A_NOTICE:
        notice(f"Tokenizing {size_text(size)} of data")
    end_token_id = tokenizer.eos_token_id if end_token_id is None else end_token_id
    texts = TextEncoder(tokenizer, seq_len, end_token_id)
    answers = AnswerEncoder(tokenizer, seq_len, end_token_id)
    kinds: dict[object, list[int]] = {}
    examples = store(_tokenize(inputs, reports, columns, texts, answers, kinds))
    if examples is None:
        raise ZeroPointError(
            f"The data has nothing to learn from.\n{summary(reports)}\n"
            f"Check the data, or raise {option('seq_len')} if its prompts are too long."
        )
    notice(summary(reports))
    examples.taught, examples.kinds = answers.taught, list(kinds.values())
    return examples


def read_texts(data: Data, columns: Columns = _USUAL_COLUMNS) -> Iterator[str]:
    """Every text, prompt, answer and message in `data`. Long texts come in several pieces."""
    for record in _records(data, columns):
        yield from record.chunks if isinstance(record, Text) else record.texts()


def read_documents(data: Data) -> list[str]:
    """The whole text of each text file, row or conversation in `data`."""
    documents = (
        "".join(record.chunks) if isinstance(record, Text) else "\n".join(record.texts())
        for record in _records(data, _USUAL_COLUMNS)
    )
    return [document for document in documents if document.strip()]


def _records(data: Data, columns: Columns) -> Iterator[Text | Conversation]:
    for source, report in zip(*open_inputs(data, quiet=True), strict=True):
        yield from read_records(source, columns, report)


def _tokenize(
    inputs: list[Input],
    reports: list[Report],
    columns: Columns,
    texts: TextEncoder,
    answers: AnswerEncoder,
    kinds: dict[object, list[int]],
) -> Iterator[tuple[Example, int]]:
    """Each example with the number of its row. Skipped rows take no number.

    `kinds` gains the numbers of the first rows of each kind.
    """
    earlier_rows, read = 0, read_preferences if columns.preferences else read_records
    for source, report in zip(inputs, reports, strict=True):
        for record in read(source, columns, report):
            is_row = record.place is not None
            if isinstance(record, Text):
                examples = texts.examples(record.chunks, is_row)
            elif isinstance(record, Preference):
                with located(report, record.place):
                    examples = iter(preference_examples(record, answers, report))
            else:
                with located(report, record.place):
                    examples = iter(answers.examples(record, report))
            row = earlier_rows + report.rows if is_row else RUNNING_TEXT
            targets_before = report.targets
            for example in examples:
                report.targets += example.target_count
                yield example, row
            if report.targets > targets_before:
                report.rows += is_row
                rows = kinds.setdefault(is_row if isinstance(record, Text) else record.kind(), [])
                rows += [row] * (len(rows) < _ROWS_OF_A_KIND)
            elif isinstance(record, Text) and record.place:
                report.count("skipped for having fewer than two tokens", record.place)
        earlier_rows += report.rows
