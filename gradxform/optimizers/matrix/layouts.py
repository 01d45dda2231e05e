"""Which axes of one layer's weight are its inputs, and which its outputs."""

import dataclasses
import re

from gradxform.optimizers.matrix.places import Place
from gradxform.optimizers.matrix.views import MatrixAxes

CONVOLUTION = r".*conv.*"
# The logical axis names of T5X and MaxText that stand for features.
_WIDTH_AXIS = r"embed(_\w+)?"
FEATURE_AXIS = rf"{_WIDTH_AXIS}|(\w+_)?(heads?|kv|qkv|mlp|head_dim|vocab|activations)(_moe)?"

_FUSED = r"(to_|w_?)?(q?kv|query_key_value|c_attn)(_proj)?"
INTO_HEADS = rf"{_FUSED}|(to_|w_?)?(q|k|v|kv|query|key|value)(_proj|_b)?"
_EXPERTS = r"(.*_)?(moe|experts?)(_.*)?"
_LARGEST_WINDOW = 32


def _split(leaf: Place, first_input: int, first_output: int) -> MatrixAxes:
    """Flax's order: separate matrices, then inputs, then outputs."""
    return MatrixAxes(leaf.axes[first_input:first_output], leaf.axes[first_output:])


def _from_axis_names(leaf: Place) -> MatrixAxes | None:
    """The model's width is on one side of the matrix, and all other features on the other."""
    names = [leaf.axis_names.get(k, "") for k in leaf.axes]
    width = tuple(k for k, x in zip(leaf.axes, names, strict=True) if re.fullmatch(_WIDTH_AXIS, x))
    if len(width) != 1 or not all(re.fullmatch(FEATURE_AXIS, name) for name in names):
        return None
    rest = tuple(k for k in leaf.axes if k not in width)
    return MatrixAxes(rest, width) if width == leaf.axes[-1:] else MatrixAxes(width, rest)


def _from_einsum_name(leaf: Place) -> MatrixAxes | None:
    """Gemma's weights, which put the heads before the inputs."""
    *_, heads, inputs, size = leaf.axes
    if leaf.is_a("(q|kv|qkv)_einsum"):
        return MatrixAxes((inputs,), (heads, size))
    if leaf.is_a("attn_vec_einsum"):
        return _split(leaf, -3, -1)
    if leaf.is_a("gating_einsum"):
        # Later versions transpose it, so that it is shaped like the projection back.
        is_transposed = any(x.shape == leaf.shape[-2:] != x.shape[::-1] for x in leaf.neighbours)
        return MatrixAxes((size,), (inputs,)) if is_transposed else _split(leaf, -2, -1)
    return None


def _from_bias(leaf: Place) -> MatrixAxes | None:
    """A bias has its kernel's output axes, after any that count separate matrices."""
    bias = leaf.bias.shape if leaf.bias else ()
    for stacked in range(len(bias) if len(bias) < len(leaf.axes) else 0):
        outputs = len(bias) - stacked
        if bias == leaf.shape[:stacked] + leaf.shape[-outputs:]:
            return _split(leaf, stacked, -outputs)
    return None


def _into_heads(leaf: Place) -> MatrixAxes | None:
    """(features, heads, size), with one more axis if queries, keys and values are fused."""
    shape = leaf.shape
    if len(shape) < 3:
        return None
    if len(shape) > 3 and leaf.is_a(_FUSED) and {2, 3} & {*shape[-3:-1]} and shape[-4] > shape[-3]:
        return _split(leaf, -4, -3)
    if shape[-3] < shape[-2]:  # There are never more heads than features.
        return None
    is_undone = shape[0] > shape[1] and any(
        x.shape == shape[1:] + shape[:1] for x in leaf.neighbours
    )
    return _split(leaf, -3, -2) if leaf.is_a(INTO_HEADS) or is_undone else None


def heads_layout(leaf: Place) -> MatrixAxes | None:
    """The axes of a projection into attention heads or out of them, if the leaf is one."""
    if len(leaf.axes) < 3 or leaf.is_a(CONVOLUTION):
        return None
    if axes := _into_heads(leaf):
        return axes
    heads, size = leaf.shape[-3:-1]
    # Keys and values may have fewer heads, and with latent attention queries have another size.
    sources = [
        x.shape for x in leaf.neighbours if x.layer.parent is leaf.layer.parent and _into_heads(x)
    ]
    is_output = leaf.is_a(r"w?_?(o|out|output)(_proj)?")
    if any(x[-2:] == (heads, size) or (is_output and heads in x[-3:-1]) for x in sources):
        return _split(leaf, -3, -1)
    return None


def _from_low_rank_pair(leaf: Place) -> MatrixAxes | None:
    """LoRA's two factors meet at one axis: the last of `a`, and the first of `b`."""
    pair = {x.layer.name[-1:]: x for x in leaf.neighbours if x.is_a("(lora_)?[ab]")}
    if len(pair) < 2 or leaf not in pair.values() or pair["a"].shape[-1:] != pair["b"].shape[:1]:
        return None
    return _split(leaf, 0, -1 if leaf is pair["a"] else 1) if leaf.is_within(".*lora.*") else None


def _from_window(leaf: Place) -> MatrixAxes | None:
    """A convolution is (*window, inputs, outputs). An uneven window might hide a stacked axis."""
    window, is_named = leaf.shape[:-2], leaf.is_a(CONVOLUTION)
    if not is_named and (len(window) < 2 or max(window) > _LARGEST_WINDOW):
        return None
    is_even = len(set(window) - {1}) < 2
    is_unstacked = any(len(x.axes) <= 2 for x in leaf.neighbours)
    is_kernel = is_named or leaf.name == "kernel"
    return _split(leaf, 0, -1) if is_even or (is_kernel and is_unstacked) else None


def _from_three_sizes(leaf: Place) -> MatrixAxes | None:
    """A weight with one axis too many, where only one reading of it is plausible."""
    if len(leaf.axes) != 3:
        return None
    (first, second, third), others = leaf.shape, {x.shape for x in leaf.neighbours if x is not leaf}
    on_first, on_second = _split(leaf, 1, 2), MatrixAxes(leaf.axes[:1], leaf.axes[2:])
    is_fused_gate = second == 2 and (third, first) in others
    if is_fused_gate or (second == 1 and first > _LARGEST_WINDOW):
        return _split(leaf, 0, 1)
    # Flax's `Dense` has two axes, so the third counts layers. Its other kernels may have three.
    is_dense = leaf.is_a(r"dense(_\d+)?|layers|blocks")
    if leaf.name == "kernel" and not is_dense:
        return None
    if (first, third, second) in others and second != third:  # That projects back.
        return on_first
    if ((third, second, first) in others and first != third) or (
        is_dense and second < first == third
    ):
        return on_second
    # Otherwise it is a batch, as in `x @ w`, unless it looks like (features, heads, size).
    return on_first if first <= second or (second == third and first != second * third) else None


def _from_experts(leaf: Place) -> MatrixAxes | None:
    return _split(leaf, -2, -1) if leaf.is_within(_EXPERTS) and not leaf.is_a(CONVOLUTION) else None


def shows_outputs_first(leaf: Place) -> bool | None:
    """Whether a weight's bias fits its first axis rather than its last; `None` if unclear."""
    if leaf.is_vector or not leaf.bias or len(leaf.bias.axes) != 1:
        return None
    fits_first, fits_last = (leaf.bias.shape[0] == leaf.shape[k] for k in (0, -1))
    return None if fits_first == fits_last else fits_first


def layout(leaf: Place, is_outputs_first: bool) -> MatrixAxes | None:
    """The axes of a leaf's matrices, or `None` if they are ambiguous. A vector is one row.

    `is_outputs_first` says that the model's other weights of this name are in PyTorch's order.
    """
    if leaf.is_vector:
        return MatrixAxes((), leaf.axes[-1:])
    if leaf.is_unclear:
        return None
    owner = leaf.parent.value if leaf.parent else None
    is_equinox = dataclasses.is_dataclass(owner) and leaf.name.startswith("weight")
    shown = shows_outputs_first(leaf)
    if is_equinox and shown is not False:  # (outputs, inputs, *window), after any stacked axes.
        output = max(len(leaf.axes) - 2 - getattr(owner, "num_spatial_dims", 0), 0)
        return MatrixAxes(leaf.axes[output + 1 :], (leaf.axes[output],))
    if is_outputs_first if shown is None else shown:
        return MatrixAxes(leaf.axes[1:], leaf.axes[:1])
    if len(leaf.axes) == 2:
        return _split(leaf, 0, 1)
    readers = (
        *(_from_einsum_name, _from_axis_names, _from_bias, _from_low_rank_pair, heads_layout),
        *(_from_experts, _from_window, _from_three_sizes),
    )
    return next(filter(None, (read(leaf) for read in readers)), None)
