"""What the ranks of a test run. Each case gives arrays, which must not depend on the ranks."""

import os
import pickle
from pathlib import Path

import numpy as np

from tests.keras.samples import X, Y, compiled
from tests.models.bert import samples as bert
from tests.tiny import PAIRS, PREFERENCES, tiny_model
from zeropoint import DDPM, Bert, Callback, Model, Sequential, ZeroPointError, nn, optim
from zeropoint.distributed import shard, world

RANK = int(os.environ.get("PMI_RANK", "0"))
QUIET = {"batch_size": 7, "verbose": False}  # The 50 rows end on a batch of one.


class At(Callback):
    """Calls `action(loop)` after a step, on some ranks or all."""

    def __init__(self, step, action, ranks=None):
        self.step, self.action, self.ranks = step, action, ranks

    def on_step(self, loop, row):
        if row["step"] == self.step and RANK in (self.ranks or [RANK]):
            self.action(loop)


class Normalized(optim.AdamW):
    """A user's rule that needs a whole parameter, though the one that it inherits doesn't."""

    def apply(self, values, gradient, state, lr):
        super().apply(values, gradient / (np.linalg.norm(gradient) + 1e-3), state, lr)


class Branches(Model):
    """Only rows with a large first feature reach `rare`, and none reaches `unused`."""

    per_example = True

    def __init__(self):
        self.usual = nn.Dense(3)

    def build(self, input_shape):
        for name, shape in {"rare": (4, 3), "gain": (), "unused": (3, 3)}.items():
            self.add_weight(name, shape, "ones")

    def forward(self, x):
        is_rare = np.asarray(x)[:, :1] > 1.3
        result = self.usual(x) * self.gain
        return result + (x * is_rare) @ self.rare if is_rare.any() else result


OPTIMIZERS = {
    "sgd": lambda: optim.SGD(lr=0.1),
    "momentum": lambda: optim.SGD(lr=0.1, momentum=0.9),
    "adamw": lambda: optim.AdamW(lr=0.01, weight_decay=0.5, decay_vectors=False),
    "adagrad": optim.Adagrad,
    "rmsprop": lambda: optim.RMSProp(momentum=0.5),
    "adamax": optim.Adamax,
    "ftrl": lambda: optim.FTRL(beta=1.0),
    "muon": lambda: optim.Muon(lr=0.01),
    "sm3": lambda: optim.SM3(momentum=0.5),
    "custom": lambda: Normalized(lr=0.01),
}


def dense(optimizer="adam"):
    return compiled(lambda: Sequential([nn.Dense(9, "tanh"), nn.Dense(3, "softmax")]), optimizer)


def everything(model):
    return model.state_dict() | model.updater.state_dict() | model.history.history


def columns(rows):
    return {key: [row[key] for row in rows if key in row] for key in rows[-1]}


def with_optimizer(name):
    parts = {"regularizer": optim.L2(1e-2), "averager": optim.ModelAverager(window=3)}
    model = dense(optim.Updater(OPTIMIZERS[name](), clip_norm=0.3, **parts))
    model.fit(X, Y, validation_data=(X[:20], Y[:20]), **QUIET)
    model.parameters()[0].requires_grad = False  # The second fit cuts in other places.
    model.fit(X, Y, validation_data=(X[:20], Y[:20]), **QUIET)
    return everything(model)


def with_branches():
    model = compiled(Branches, OPTIMIZERS["adamw"]())
    model.fit(X, Y, 2, **QUIET)
    return everything(model)


def with_a_stream():
    model = dense()
    model.fit(lambda: zip(X, Y, strict=True), epochs=2, **QUIET)
    return everything(model)


def with_a_stop_on_the_last_rank():
    model = dense()
    stop = At(3, lambda loop: setattr(loop, "stop", True), [world().size - 1])
    model.fit(X, Y, callbacks=[stop], **QUIET)
    return everything(model)


def with_tokens(model_type="llama", **settings):
    model = tiny_model(model_type)
    rows = model.finetune(PAIRS, val_data=PAIRS[:4], steps=6, batch_size=5, lr=1e-3, **settings)
    return columns(rows)


def with_preferences():
    """Only the losses, as an accuracy turns on rounding while the rewards are still zero."""
    settings = {"val_data": PREFERENCES[:4], "steps": 3, "batch_size": 5, "lr": 1e-3}
    found = columns(tiny_model().finetune(PREFERENCES, **settings))
    return {key: found[key] for key in ("loss", "val_loss", "grad_norm")}


def with_bert(kind, rows, **settings):
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    model = Bert.from_pretrained(bert.copy_of(kind, Path(), no_dropout))
    return columns(model.finetune(rows, steps=4, **settings))


def norm_statistics():
    """The first layer's running mean is that of the inputs, however they are divided."""
    model = compiled(lambda: Sequential([nn.BatchNormalization(), nn.Dense(3, "softmax")]))
    model.fit(X, Y, **QUIET)
    return {"mean": model.layers[0].moving_mean.data}


def with_diffusion():
    model = DDPM((4, 4), widths=(8, 8))
    model.fit(np.random.default_rng(0).random((10, 4, 4)), 2, **QUIET)
    return everything(model)


def state_held():
    held, model = [], dense()

    def count(loop):
        states = loop.updater.optimizer.states.values()
        held.append(sum(array.size for state in states for array in state.values()))

    model.fit(X, Y, callbacks=[At(2, count)], **QUIET)
    return held[0]


def rows_seen():
    seen = []

    class Counting(Branches):
        def forward(self, x):
            seen.append(len(x) * self.training)
            return super().forward(x)

    compiled(Counting).fit(X, Y, **QUIET)
    return sum(seen)


CASES = {name: lambda name=name: with_optimizer(name) for name in OPTIMIZERS} | {
    "branches": with_branches,
    "stream": with_a_stream,
    "stop": with_a_stop_on_the_last_rank,
    "tokens": with_tokens,
    "slots": lambda: with_tokens("zeropoint", accumulate=2),
    "lora": lambda: with_tokens(lora=2, merge=True),
    "bert": lambda: with_bert("plain", bert.ROWS, label_column="topic", batch_size=5),
    "pairs": lambda: with_bert("sentences", bert.PAIRS, val_data=bert.PAIRS[:5], batch_size=6),
    "preferences": with_preferences,
    "statistics": norm_statistics,
}
# These draw random numbers for each micro-batch, so they depend on the number of those.
RANDOM_CASES = {"dropout": lambda: with_tokens("gpt2"), "diffusion": with_diffusion}


def run_cases():
    results = {"state": state_held(), "rows": rows_seen()}
    for name, case in (CASES | RANDOM_CASES).items():
        shard.BUCKET_SIZE = 50 if name in OPTIMIZERS else 5000  # So that there are several.
        results[name] = case()
    Path("results").write_bytes(pickle.dumps(results))


def caught(action):
    """The message of the error that `action` must raise."""
    try:
        action()
    except (ZeroPointError, ValueError) as error:
        return str(error)
    raise AssertionError("There was no error.")
