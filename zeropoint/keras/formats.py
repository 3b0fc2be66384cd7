"""The checkpoint format that a Model needs: 1 if the first release can read it rightly, else 2."""

from collections.abc import Iterable
from typing import Any

from zeropoint import nn
from zeropoint.hub.layout import FORMAT
from zeropoint.nn.calls import made_by
from zeropoint.nn.losses import is_written_for_keras
from zeropoint.nn.module import takes_training
from zeropoint.nn.symbols import TEXT
from zeropoint.nn.trees import leaves

# What format 1 lacks. A class, keyword or name that is added to `nn` must be added here.
_LATER_CLASSES = (
    nn.AveragePooling1D,
    nn.Bidirectional,
    nn.Conv1D,
    nn.Conv2DTranspose,
    nn.GlobalAveragePooling1D,
    nn.GlobalAveragePooling2D,
    nn.GlobalMaxPooling1D,
    nn.GlobalMaxPooling2D,
    nn.LSTM,
    nn.MaxPooling1D,
    nn.Rescaling,
    nn.Reshape,
    nn.TextVectorization,
    nn.metrics.AUC,
    nn.metrics.Precision,
    nn.metrics.Recall,
    nn.regularizers.L1L2,
)
_LATER_KEYWORDS = {
    nn.Conv2D: {"kernel_regularizer", "bias_regularizer"},
    nn.Dense: {"kernel_regularizer", "bias_regularizer"},
    nn.Embedding: {"mask_zero", "embeddings_regularizer"},
    nn.GRU: {"return_state", "go_backwards", "dropout", "recurrent_dropout"}
    | {"kernel_regularizer", "recurrent_regularizer"},
    nn.metrics.Metric: {"name"},
}
_LATER_METRICS = {"acc", "auc", "precision", "recall"}


def model_format(made: Iterable[Any], compiled: Any) -> int:
    """That of a model with these layers, symbols and so on, and these arguments of `compile`."""
    is_later = any(map(_is_later, made)) or any(map(_is_later_score, leaves(compiled)))
    return 2 if is_later else FORMAT


def _is_later_score(given: Any) -> bool:
    """A reader of format 1 would call `function(y_true, y_pred)` with the prediction first."""
    if isinstance(given, str):
        return given.lower() in _LATER_METRICS
    if isinstance(given, type):
        return issubclass(given, _LATER_CLASSES)
    return is_written_for_keras(given)


def _is_later(item: Any) -> bool:
    if isinstance(item, nn.BatchNormalization) and not (item.trainable or item.scale):
        return True  # In format 1, only a frozen scale keeps the running statistics as they are.
    if (call := made_by(item)) is None:
        return False
    maker, args, kwargs = call
    if isinstance(maker, nn.Module):  # a layer on symbols
        if isinstance(maker, nn.GRU):
            state = kwargs.get("initial_state", args[1] if len(args) > 1 else None)
            if "mask" in kwargs or len(args) > 2 or isinstance(state, list | tuple):
                return True
        return "training" in kwargs and not takes_training(maker)
    if maker is nn.Input:
        return args[2] == TEXT
    if not isinstance(maker, type):
        return False
    is_ours = getattr(maker.__init__, "__module__", "").startswith("zeropoint.")  # type: ignore[misc]
    return issubclass(maker, _LATER_CLASSES) or any(
        is_ours and issubclass(maker, kind) and keywords & set(kwargs)
        for kind, keywords in _LATER_KEYWORDS.items()
    )
