"""Reading whole documents, for work that must keep them apart."""

from zeropoint.data.columns import Columns
from zeropoint.data.files import Data, find_inputs
from zeropoint.data.loading import new_report
from zeropoint.data.records import Text, read_records


def read_documents(data: Data) -> list[str]:
    """The text of each text file, row or conversation in `data`."""
    documents = []
    for source in find_inputs(data)[0]:
        for record in read_records(source, Columns(), new_report(source)):
            if isinstance(record, Text):
                documents.append("".join(record.chunks))
            else:
                documents.append("\n".join(message["content"] for message in record.messages))
    return [document for document in documents if document.strip()]
