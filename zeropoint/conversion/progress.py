"""What a conversion has done so far, kept on disk so that a kill loses one layer's work."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.base.notices import notice
from zeropoint.base.settings import write_json
from zeropoint.hub.folders import staged
from zeropoint.hub.source import open_source
from zeropoint.hub.tensors import TensorFiles, write_tensors

FOLDER = ".zeropoint-conversion"  # inside the output folder
_STEM, _INPUTS = "progress", "inputs.json"


class Progress:
    """The `arrays` that the first `steps` of a conversion left. Without `out`, nothing is stored.

    `inputs` is all that decides the result. Stored work on other inputs is an error, unless
    `overwrite` allows starting again.
    """

    def __init__(self, out: Path | None, inputs: Mapping[str, Any], overwrite: bool) -> None:
        self._folder, self._inputs = out and out / FOLDER, inputs
        self.steps = 0
        self.arrays: dict[str, np.ndarray] = {}
        if self._folder and self._folder.exists():
            try:
                self._load(self._folder)
            except ZeroPointError as error:
                if not overwrite:
                    raise ZeroPointError(
                        f"{out} holds an unfinished conversion that can't be resumed. {error} "
                        f"Or pass {checks.option('overwrite', True)} to start again."
                    ) from error

    def _load(self, folder: Path) -> None:
        source = open_source(folder)
        stored = source.read_json(_INPUTS) or {}
        if changed := [key for key, value in self._inputs.items() if stored.get(key) != value]:
            raise ZeroPointError(f"These differ: {listing(changed)}. Repeat its command.")
        files = TensorFiles(source, _STEM)
        self.steps, self.arrays = int(files.read("steps")), {n: files.read(n) for n in files.shapes}
        notice(f"Resuming the conversion in {folder.parent}.")

    def advance(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Count a step as done, and add the arrays that it made or changed."""
        self.steps += 1
        self.arrays |= {**arrays, "steps": np.array(self.steps)}
        if self._folder:
            with staged(self._folder) as staging:
                write_tensors(staging, self.arrays, stem=_STEM, max_shard_size="1TB")
                write_json(staging / _INPUTS, self._inputs)


def remove_progress(out: Path) -> None:
    """Call this once the result is saved."""
    shutil.rmtree(out / FOLDER, ignore_errors=True)
