"""Until audit/ imports `read_documents` from loading.py."""

from zeropoint.data.loading import read_documents

__all__ = ["read_documents"]
