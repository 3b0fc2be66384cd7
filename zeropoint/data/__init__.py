"""From users' files to tokenized examples.

files, folders -> decoding -> rows (json_rows, table_rows, arrow_rows) -> records
-> windows, answers or preferences
"""

from zeropoint.data.columns import Columns
from zeropoint.data.examples import Examples
from zeropoint.data.files import Data
from zeropoint.data.loading import load_examples, read_texts

__all__ = ["Columns", "Data", "Examples", "load_examples", "read_texts"]
