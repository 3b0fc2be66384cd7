"""A request's JSON. Each field is read, and so honoured, or it is refused."""

import json
from collections.abc import Collection
from typing import Any, NoReturn

from zeropoint.base.errors import listing
from zeropoint.base.settings import Settings, parse_json
from zeropoint.server.errors import Refusal

# Labels for the caller's own records, which ask nothing of an answer.
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key")


class Fields(Settings):
    """Settings whose faults name the field as OpenAI does, by its `path` from the top."""

    def __init__(self, values: Any, path: str = "") -> None:
        if not isinstance(values, dict):
            message = f"{path or 'The body'} must be a JSON object, not {values!r:.60}."
            raise Refusal(message, param=path or None)
        super().__init__(values, path or "The request")
        self._prefix = path and f"{path}."

    @classmethod
    def parse(cls, body: bytes) -> "Fields":
        try:
            values = parse_json(body.decode(), "The body")
            json.dumps(values, ensure_ascii=False, allow_nan=False).encode()
        except ValueError as error:  # also for NaN, and for half of a character
            raise Refusal(f"The body is not valid JSON in UTF-8: {error!s:.200}.") from None
        return cls(values)

    def has(self, key: str) -> bool:
        return self.get(key, None) is not None

    def text(self, key: str) -> str:
        if not isinstance(value := self.get(key, None), str):
            self.refuse(key, "it must be a string")
        return value

    def texts(self, key: str, most: int) -> list[str]:
        """One string, or a list of them."""
        value = self.get(key, None)
        texts = value if isinstance(value, list) else [value]
        if not 0 < len(texts) <= most or not all(isinstance(x, str) and x for x in texts):
            self.refuse(key, f"it must be a string or a list of 1 to {most:,}, none empty")
        return texts

    def between(self, key: str, least: float, most: float) -> float | None:
        value = self.get(key, None)
        if value is not None and (type(value) not in (int, float) or not least <= value <= most):
            self.refuse(key, f"it must be a number from {least:g} to {most:g}")
        return value

    def section(self, key: str) -> "Fields":
        """The nested object under `key`, which is empty if absent."""
        part = self._sections.setdefault(key, Fields(self.get(key, {}), self._prefix + key))
        assert isinstance(part, Fields)
        return part

    def sections(self, key: str, most: int) -> list["Fields"]:
        """The objects in the list under `key`. Each needs its own `check_all_read`."""
        if not isinstance(items := self.get(key, []), list) or len(items) > most:
            self.refuse(key, f"it must be a list of at most {most:,} objects")
        return [Fields(item, f"{self._prefix}{key}[{n}]") for n, item in enumerate(items)]

    def check_all_read(self, inert: Collection[str] = _LABELS) -> None:
        if unread := [f"{self._prefix}{key:.80}" for key in self.unread(inert)]:
            message = f"This server can't honour {listing(unread)}. Leave that out."
            raise Refusal(message, param=unread[0], code="unsupported_parameter")

    def refuse(self, key: str, reason: str) -> NoReturn:
        value, name = self.values.get(key), self._prefix + key
        found = "missing" if value is None else f"{json.dumps(value, ensure_ascii=False):.80}"
        raise Refusal(f"{name} is {found}, but {reason}.", param=name)
