"""Finding the axes that count layers or experts, which `scan` and `vmap` add to a whole module.

Every leaf of such a module has that axis in the same position, and of the same size. Shapes can
agree by chance, so the module must also show some sign of being a stack.
"""

import re

from gradxform.optimizers.matrix.layouts import CONVOLUTION, FEATURE_AXIS, INTO_HEADS, heads_layout
from gradxform.optimizers.matrix.places import TABLE, Place

_STACK = r"(.*_)?(scan|scanned|stack|stacked|vmap|experts)(_.*)?"
_LAYER_AXIS = r"(.*_)?(layers?|stack|scan|stages?|blocks?|repeats?|ensemble)"
_EXPERT_AXIS = r"exp|experts?"


def remove_stacked_axes(node: Place) -> None:
    """Take the axes that count layers or experts out of `axes`, in each leaf below `node`."""
    if not node.children:
        rest = tuple(k for k in node.axes if not _is_named_stacked(node, k))
        if len(rest) >= _least_rank(node):  # A mesh axis with such a name may split any matrix.
            node.axes = rest
        return
    # If the axis that gave the module its name has been declared, the name shows no other.
    is_named = bool(re.fullmatch(_STACK, node.name)) and not any(x.layer_axes for x in node.arrays)
    while positions := _likeliest(node.arrays, is_named):
        # Only Flax stacks on an axis other than the first.
        is_unclear = len(positions) > 1 and any(x.name == "kernel" for x in node.arrays)
        for leaf in node.arrays:
            leaf.axes = tuple(k for k in leaf.axes if k != leaf.axes[positions[0]])
            leaf.is_unclear |= is_unclear
        is_named = False
    for child in node.children.values():
        remove_stacked_axes(child)


def _is_named_stacked(leaf: Place, axis: int) -> bool:
    """Whether Flax's metadata says so. The last axis of a router is named after experts too."""
    name = leaf.axis_names.get(axis, "")
    is_router = axis == leaf.axes[-1] and not leaf.is_named_vector
    return bool(re.fullmatch(_LAYER_AXIS if is_router else f"{_LAYER_AXIS}|{_EXPERT_AXIS}", name))


def _likeliest(leaves: list[Place], is_named: bool) -> list[int]:
    """The position at which these leaves are stacked: none, one, or several that tie."""
    weights = [leaf for leaf in leaves if not leaf.is_vector]
    if not any(len(leaf.axes) > 2 for leaf in weights):
        return []
    last = [-1] if len(weights) > 1 else []  # In one layer, that is a bias with several axes.
    fitting = {tuple(x.axes[k] for x in leaves): k for k in [*last, 2, 1, 0] if _fits(leaves, k)}
    positions = sorted(fitting.values(), key=lambda k: k % 4)
    if told := [k for k in positions if any(_is_named_stacked(x, x.axes[k]) for x in leaves)]:
        return told[:1]
    vector_rank = min(map(len, _telling_vectors(leaves, weights)), default=0)
    if vector_rank > 2 and 0 in positions:
        return [0]  # Stacks of stacks are taken apart one at a time.
    if vector_rank < 2 and not is_named:
        positions = [k for k in positions if _repeats(leaves, weights, k)]
    elif any(len(leaf.axes) == 2 for leaf in weights):
        positions = [k for k in positions if k == 0 or _keeps_width(weights, k)]
    positions = [k for k in positions if _keeps_width(weights, k)] or positions
    fewest = min((leaves[0].shape[k] for k in positions), default=0)
    tied = [k for k in positions if leaves[0].shape[k] == fewest]
    return [k for k in tied if k in (0, 1)] or tied


def _without(leaf: Place, position: int) -> tuple[int, ...]:
    position %= len(leaf.axes)
    return leaf.shape[:position] + leaf.shape[position + 1 :]


def _least_rank(leaf: Place) -> int:
    """How many axes a leaf of this name has in a single layer, at least."""
    if leaf.is_named_vector:
        return int(leaf.name in ("bias", "b"))
    if leaf.is_a("q?kv_einsum"):
        return 4
    if windows := getattr(leaf.layer.value, "num_spatial_dims", 0):  # Equinox's convolutions.
        return 2 + windows
    if leaf.is_a("(q|attn_vec|gating)_einsum"):
        return 3
    if leaf.name == "kernel":
        return 3 if leaf.is_a(CONVOLUTION) else 2
    return 2 if leaf.is_a(TABLE) else 0


def _fits(leaves: list[Place], position: int) -> bool:
    """Whether all leaves agree at `position`, and would make sense as layers without it."""
    if any(len(leaf.axes) <= max(abs(position), _least_rank(leaf)) for leaf in leaves):
        return False
    if len({leaf.shape[position] for leaf in leaves}) > 1:
        return False
    for leaf in leaves:
        if re.fullmatch(FEATURE_AXIS, leaf.axis_names.get(leaf.axes[position], "")):
            return False
        if leaf.bias and not leaf.is_vector:
            kernel, bias = _without(leaf, position), _without(leaf.bias, position)
            if bias[-1] != kernel[-1] and bias[0] not in kernel[: 1 if position else 2]:
                return False
    return True


def _telling_vectors(leaves: list[Place], weights: list[Place]) -> list[tuple[int, ...]]:
    """The shapes of the vectors, less those that have several axes for another reason."""
    per_head = {
        x.bias
        for x in weights
        if x.bias
        and x.bias.shape == x.shape[1:]
        and (x.shape[0] != x.shape[1] or heads_layout(x))
        and not x.is_a(r"dense(_\d+)?")
    }
    shapes = [x.shape for x in leaves if x.is_named_vector and x not in per_head]
    return [shape for shape in shapes if len(shape) < 3 or 1 not in shape[1:]]


def _keeps_width(weights: list[Place], position: int) -> bool:
    """Whether a layer could return as many features as it takes, which `scan` requires."""
    shapes = [(x, _without(x, position)) for x in weights if len(x.axes) > 2]
    inputs = {shape[-2 if leaf.is_a(CONVOLUTION) else 0] for leaf, shape in shapes}
    return any(shape[-1] in inputs for _, shape in shapes)


def _repeats(leaves: list[Place], weights: list[Place], position: int) -> bool:
    """Whether shapes alone show a stack, in a module whose names and vectors do not."""
    rank = min(len(leaf.axes) for leaf in leaves)
    if len(weights) < 2 or all(x.name == "kernel" and x.is_a(r"(layers_)?\d+") for x in weights):
        return False  # A sequence of convolutions has one window, which looks like a stack.
    if rank > 3:
        return any(x.is_a(INTO_HEADS) for x in weights) and _keeps_width(weights, position)
    if rank < 2 or all(map(heads_layout, weights)):
        return False
    if position == 0 and all(x.shape[0] < x.shape[1] for x in weights if len(x.axes) > 2):
        return True
    return all(len(x.axes) > 2 for x in weights) and _keeps_width(weights, position)
