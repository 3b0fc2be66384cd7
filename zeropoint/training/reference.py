"""What a loss needs of the model as it was before the first step, as DPO's does.

It is a few numbers for each example. They are computed once and kept with every checkpoint, so
that no second copy of the model is held, and a resumed run needs none.
"""

from collections.abc import Callable
from itertools import islice
from pathlib import Path

import numpy as np

from zeropoint.base.errors import ZeroPointError
from zeropoint.base.notices import notice
from zeropoint.distributed.data_parallel import DataParallel
from zeropoint.distributed.group import ProcessGroup
from zeropoint.hub.layout import REFERENCE
from zeropoint.hub.source import Source
from zeropoint.hub.tensors import TensorFiles, write_tensors
from zeropoint.models.weights import fingerprint
from zeropoint.nn import Module
from zeropoint.nn.module import in_mode
from zeropoint.training.batches import RowBatches
from zeropoint.training.saving import read_state
from zeropoint.training.workers import Workers

Measure = Callable[[np.ndarray], np.ndarray]  # from the numbers of examples to (examples, 2)

_FEW_TOKENS = 100_000
_ROWS_AT_ONCE = 64


class Reference:
    """The values for each part of the data, by its name. Those not yet computed are NaN.

    `weights` is a hash of the model that they come from: `model`, or the one that `resumed` had.
    """

    def __init__(self, model: Module, ranks: ProcessGroup, resumed: Source | None) -> None:
        self._model, self._ranks = model, ranks
        self._values: dict[str, np.ndarray] = {}
        self.weights = present = fingerprint(model, with_adapters=True)
        if resumed is not None:
            self.weights = read_state(resumed).section("run").get(REFERENCE)
            if resumed.has(f"{REFERENCE}.safetensors"):
                files = TensorFiles(resumed, REFERENCE)
                self._values = {name: np.array(files.read(name)) for name in files.shapes}
        self._is_at_hand = self.weights == present

    def values(
        self, name: str, measure: Measure, batches: RowBatches, used: int | None = None
    ) -> np.ndarray:
        """Those of the part `name`, of which the run takes the first `used` batches, or all.

        Call this before the model changes.
        """
        lengths, stored = batches.lengths, self._values.get(name)
        if stored is None or stored.shape != (len(lengths), 2):
            self._values[name] = np.full((len(lengths), 2), np.nan, np.float32)
        values, rows = self._values[name], np.concatenate([*islice(batches.epoch(0), used)])
        if not np.isnan(values[rows]).any():
            return values
        if not self._is_at_hand:
            raise ZeroPointError(
                "The checkpoint lacks the reference log-probabilities of examples that these steps "
                "need, and only the model that the run began with can give them. Load that model, "
                "and resume the run in its folder."
            )
        # If it costs little, do the rest too: the run can then be lengthened from any checkpoint.
        if lengths.sum() <= max(3 * lengths[rows].sum(), _FEW_TOKENS):
            rows = np.arange(len(lengths))
        rows = rows[np.isnan(values[rows]).any(axis=1)]
        notice(f"Computing the reference log-probabilities of {len(rows):,} {name} example(s).")
        for numbers, found in self._measured(measure, batches, rows):
            values[numbers] = found
        return values

    def _measured(
        self, measure: Measure, batches: RowBatches, rows: np.ndarray
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each micro-batch of `rows` with its values. The ranks share the work."""
        from tqdm import tqdm

        results: list[tuple[np.ndarray, np.ndarray]] = []
        bar = tqdm(total=len(rows), unit="row", leave=False, disable=self._ranks.rank != 0 or None)
        with bar, Workers() as workers, in_mode(self._model, training=False):
            parallel = DataParallel(self._ranks, workers.threads)
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                group = rows[start : start + _ROWS_AT_ONCE]
                micro_batches = batches.divide([group], parallel.threads)
                local = parallel.local(micro_batches)
                found = dict(zip(local, workers.evaluate(measure, [*local.values()]), strict=True))
                every = parallel.gather("computing the reference", found)
                results += zip(micro_batches, every, strict=True)
                bar.update(len(group))
        return results

    def write(self, folder: Path) -> None:
        write_tensors(folder, self._values, stem=REFERENCE)
