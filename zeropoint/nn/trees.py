"""Trees, which hold a model's inputs and outputs: nested lists, tuples and dicts of leaves."""

from collections.abc import Callable
from typing import Any

from zeropoint.autograd import Tensor
from zeropoint.kernels.arrays import is_ndarray


def map_tree(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """A tree of `function` on each leaf, with the leaves in the same place of the `others`."""
    if isinstance(tree, dict):
        return {key: map_tree(function, tree[key], *(o[key] for o in others)) for key in tree}
    if isinstance(tree, list | tuple):
        items = [map_tree(function, *group) for group in zip(tree, *others, strict=True)]
        return items if isinstance(tree, list) else tuple(items)
    return function(tree, *others)


def named_leaves(tree: Any, name: str = "") -> list[tuple[str, Any]]:
    """Each leaf with its path, such as `x['image']` if `name` is x."""
    if not isinstance(tree, dict | list | tuple):
        return [(name, tree)]
    items = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return [pair for key, item in items for pair in named_leaves(item, f"{name}[{key!r}]")]


def leaves(tree: Any) -> list[Any]:
    """The leaves, in order."""
    return [leaf for _, leaf in named_leaves(tree)]


def is_array(value: Any) -> bool:
    """Whether `value` is an array or a Tensor."""
    return isinstance(value, Tensor) or is_ndarray(value)
