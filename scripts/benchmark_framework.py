"""Time a training step beside PyTorch eager, for dense, recurrent and convolutional networks.

    python scripts/benchmark_framework.py [--rounds 5] [--models mlp gru lstm bilstm cnn]

Both sides train the same network with Adam on shuffled batches, on all cores. Ours is the whole of
`fit`, with its checks; PyTorch's is a bare loop, in its usual form and with its faster options.
The sides take turns, and each figure is the median over the rounds. Needs the `peers` extra.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch

from zeropoint import Sequential, nn
from zeropoint.base.threads import thread_count
from zeropoint.kernels.dispatch import backend

CLASSES, WORDS = 10, 5000


class TorchGru(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gru, self.head = torch.nn.GRU(32, 128, batch_first=True), torch.nn.Linear(128, CLASSES)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.gru(x)[1][0])


class TorchLstm(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = torch.nn.LSTM(32, 128, batch_first=True)
        self.head = torch.nn.Linear(128, CLASSES)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(x)[1][0][0])


class TorchBiLstm(torch.nn.Module):
    """Padding is left out by packing, as a mask leaves it out."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(WORDS, 64), torch.nn.Linear(128, CLASSES)
        self.lstm = torch.nn.LSTM(64, 64, batch_first=True, bidirectional=True)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        vectors, lengths = self.embedding(ids), (ids != 0).sum(1)
        packed = torch.nn.utils.rnn.pack_padded_sequence(vectors, lengths, True, False)
        return self.head(torch.cat(tuple(self.lstm(packed)[1][0]), 1))


def mlp() -> tuple[list[nn.Module], torch.nn.Module]:
    t = torch.nn
    ours = [nn.Dense(256, "relu"), nn.Dense(128, "relu"), nn.Dense(CLASSES)]
    theirs = [t.Linear(784, 256), t.ReLU(), t.Linear(256, 128), t.ReLU(), t.Linear(128, CLASSES)]
    return ours, t.Sequential(*theirs)


def gru() -> tuple[list[nn.Module], torch.nn.Module]:
    return [nn.GRU(128), nn.Dense(CLASSES)], TorchGru()


def lstm() -> tuple[list[nn.Module], torch.nn.Module]:
    return [nn.LSTM(128), nn.Dense(CLASSES)], TorchLstm()


def bilstm() -> tuple[list[nn.Module], torch.nn.Module]:
    ours = [nn.Embedding(WORDS, 64, mask_zero=True), nn.Bidirectional(nn.LSTM(64))]
    return [*ours, nn.Dense(CLASSES)], TorchBiLstm()


def cnn() -> tuple[list[nn.Module], torch.nn.Module]:
    t = torch.nn
    ours = [nn.Conv2D(32, 3, activation="relu"), nn.MaxPool2D()]
    ours += [nn.Conv2D(64, 3, activation="relu"), nn.MaxPool2D()]
    ours += [nn.Flatten(), nn.Dense(128, "relu"), nn.Dense(CLASSES)]
    theirs = [t.Conv2d(1, 32, 3), t.ReLU(), t.MaxPool2d(2)]
    theirs += [t.Conv2d(32, 64, 3), t.ReLU(), t.MaxPool2d(2)]
    theirs += [t.Flatten(), t.Linear(1600, 128), t.ReLU(), t.Linear(128, CLASSES)]
    return ours, t.Sequential(*theirs)


# The two networks, the shape of an example, the batch size, and the steps in a round.
CASES = {
    "mlp": (mlp, (784,), 128, 200),
    "gru": (gru, (50, 32), 64, 30),
    "lstm": (lstm, (50, 32), 64, 30),
    "bilstm": (bilstm, (50,), 64, 20),
    "cnn": (cnn, (28, 28, 1), 128, 20),
}


def our_epoch(layers: list[nn.Module], x: np.ndarray, y: np.ndarray, batch: int) -> Callable:
    model = Sequential(layers)
    model.compile("sparse_categorical_crossentropy", "adam")
    return lambda: model.fit(x, y, batch_size=batch, verbose=False)


def torch_epoch(
    model: torch.nn.Module, x: np.ndarray, y: np.ndarray, batch: int, tuned: bool
) -> Callable:
    """`tuned` chooses the fused Adam, and channels-last images."""
    inputs, labels = torch.from_numpy(x), torch.from_numpy(y)
    if x.ndim == 4:
        inputs = torch.from_numpy(x.transpose(0, 3, 1, 2).flatten()).view(len(x), -1, *x.shape[1:3])
        model = model.to(memory_format=torch.channels_last) if tuned else model
    optimizer = torch.optim.Adam(model.parameters(), fused=tuned or None)

    def epoch() -> None:
        for rows in torch.randperm(len(x)).split(batch):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs[rows]), labels[rows]).backward()
            optimizer.step()

    return epoch


def measure(name: str, rounds: int) -> list[float]:
    """Milliseconds a step: ours, PyTorch's, and PyTorch's when tuned."""
    make, shape, batch, steps = CASES[name]
    rng = np.random.default_rng(0)
    x = rng.standard_normal((batch * steps, *shape), np.float32)
    if name == "bilstm":  # Ids, of texts that have from 1 to 50 words.
        x = rng.integers(1, WORDS, x.shape) * (np.arange(50) <= rng.integers(50, size=(len(x), 1)))
    y = rng.integers(CLASSES, size=len(x))
    epochs = [our_epoch(make()[0], x, y, batch)]
    epochs += [torch_epoch(make()[1], x, y, batch, tuned) for tuned in (False, True)]
    times: list[list[float]] = [[] for _ in epochs]
    for _ in range(rounds + 1):  # The first round warms up.
        for epoch, record in zip(epochs, times, strict=True):
            time.sleep(0.2)  # Lets the other side's threads stop spinning.
            start = time.perf_counter()
            epoch()
            record.append((time.perf_counter() - start) * 1000 / steps)
    return [statistics.median(record[1:]) for record in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    torch.set_num_threads(thread_count())
    print(f"{thread_count()} threads, {backend()} backend, PyTorch {torch.__version__}\n")
    print("| Model | ZeroPoint, ms | PyTorch, ms | Our speed | PyTorch tuned, ms | Our speed |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name in options.models:
        ours, *peers = measure(name, options.rounds)
        cells = " | ".join(f"{peer:.2f} | {peer / ours:.2f}x" for peer in peers)
        print(f"| {name} | {ours:.2f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
