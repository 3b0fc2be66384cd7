"""`get_weights` and `set_weights`: a module's weights as a list, in Keras's order and layout."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from zeropoint.base.errors import ZeroPointError
from zeropoint.kernels.arrays import to_host
from zeropoint.nn.module import Module, _members
from zeropoint.nn.parameter import Parameter

# Gives an array of a parameter's shape: its values, or for `set_weights`, where each of them lies.
Read: TypeAlias = Callable[[Parameter], np.ndarray]


class WeightLists(Module):
    """A layer whose weights Keras holds otherwise defines `_keras_layout(read)`.

    That only rearranges what `read` gives, so it serves in both directions.
    """

    def get_weights(self) -> list[np.ndarray]:
        """A copy of each weight, frozen or not, as the same layer of Keras would give it."""
        arrays = _listed(self, lambda weight: np.asarray(to_host(weight.data)), set())
        return [np.array(array, order="C") for array in arrays]

    def set_weights(self, weights: Sequence[ArrayLike]) -> None:
        """Take a list like that of `get_weights`. If any of it doesn't fit, nothing changes."""
        indices, total = {}, 0
        for parameter in self.parameters():
            indices[parameter] = np.arange(total, total + parameter.size).reshape(parameter.shape)
            total += parameter.size
        places, kind = _listed(self, indices.__getitem__, set()), type(self).__name__
        if len(weights) != len(places):
            hint = "" if self.built else " A layer makes its weights when it is first called."
            raise ZeroPointError(f"{kind} has {len(places)} weights, and got {len(weights)}.{hint}")
        values = np.empty(total, np.float32)
        for number, (place, weight) in enumerate(zip(places, weights, strict=True)):
            if np.shape(weight) != place.shape:
                raise ZeroPointError(
                    f"Weight {number} of {kind} has shape {place.shape}, not {np.shape(weight)}."
                )
            values[place] = np.asarray(weight)
        self.load_state_dict({name: values[indices[p]] for name, p in self.named_parameters()})

    def count_params(self) -> int:
        """How many numbers the weights hold."""
        return sum(parameter.size for parameter in self.parameters())


def _listed(item: Module | Parameter, read: Read, seen: set[int]) -> list[np.ndarray]:
    """A module's own weights come before those of its layers. What is shared comes once."""
    if id(item) in seen:
        return []
    seen.add(id(item))
    if isinstance(item, Parameter):
        return [read(item)]
    if (layout := getattr(item, "_keras_layout", None)) and item.built:
        return layout(read)
    members = sorted((member for _, member in _members(item)), key=lambda x: isinstance(x, Module))
    return [array for member in members for array in _listed(member, read, seen)]
