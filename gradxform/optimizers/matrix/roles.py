"""Which weights are not hidden matrices: embeddings, output heads, and filters for each channel."""

import re
from typing import Literal, TypeAlias

from gradxform.extend import shape_of
from gradxform.optimizers.matrix.layouts import CONVOLUTION
from gradxform.optimizers.matrix.places import TABLE, Place
from gradxform.optimizers.matrix.views import MatrixAxes

Role: TypeAlias = Literal["matrix", "embedding", "head", "vector"]

_HEAD = r"(.*_)?(head|logits\w*|classifier|unembed\w*|readout)|w_u"
_LAST = r"fc|decoder|(dense_|linear_|fc_|w_)?(out|output|final)(_layer|_proj|_dense|_linear)?"
_ATTENTION = r"(.*_)?(attn|attention|mixer)(_?block)?(_?\d+)?"
_FEED_FORWARD = r"(.*_)?(mlp|ffn|ff|feed_forward|moe)(_?block)?(_?\d+)?"
_BLOCK = r"(.*(block|layer)s?_?|h_?)?\d+|(.*_)?block"


def _is_table(leaf: Place) -> bool:
    """A lookup table, or a low-rank correction to one."""
    return leaf.is_a(TABLE) or (leaf.is_a("lora_[ab]") and leaf.is_within(TABLE))


def _is_depthwise(leaf: Place) -> bool:
    """A convolution that mixes no channels, so that it is no matrix between them."""
    if leaf.layer is leaf:
        return leaf.is_a(r"conv(1d)?_(weight|kernel|w)") and len(leaf.axes) == 2
    is_named = leaf.is_a(r"(.*_)?(dw|depthwise).*") or (
        leaf.is_a(CONVOLUTION) and len(leaf.axes) == 3
    )
    return is_named and len(leaf.axes) > 2 and 1 in (leaf.shape[1], leaf.shape[-2])


def _modules_around(leaf: Place, root: Place) -> list[Place]:
    """The modules above a leaf's layer, short of those that hold the whole model."""
    return [x for x in leaf.layer.lineage() if len(x.arrays) < len(root.arrays)][1:]


def _is_part_of_a_block(module: Place) -> bool:
    """Attention, or an MLP that stands beside attention or returns to the width that it took."""
    if not re.fullmatch(_FEED_FORWARD, module.name):
        return bool(re.fullmatch(_ATTENTION, module.name))
    siblings = module.parent.children.values() if module.parent else ()
    shapes = {x.shape for x in module.arrays if len(set(x.shape)) == 2}
    returns = any(shape[::-1] in shapes for shape in shapes)
    return returns or any(re.fullmatch(_ATTENTION, x.name) for x in siblings)


def _is_repeated(module: Place) -> bool:
    stem = module.name.rstrip("0123456789")
    siblings = module.parent.children.values() if module.parent else ()
    is_numbered = sum(x.name.rstrip("0123456789") == stem for x in siblings) > 1
    return is_numbered or bool(re.fullmatch(_BLOCK, module.name))


def _last_layers(layers: list[Place]) -> list[Place]:
    """Those named as a network's last, or else the one with the highest number."""
    if named := [leaf for leaf in layers if leaf.is_a(_LAST)]:
        return named
    numbers = {x: re.fullmatch(r"\D*(\d+)", x.layer.name) for x in layers if x.layer is not x}
    numbered = {leaf: int(number[1]) for leaf, number in numbers.items() if number}
    return [max(numbered, key=numbered.__getitem__)] if numbered else []


def _heads(
    root: Place, layouts: dict[Place, MatrixAxes | None], tables: list[Place]
) -> list[Place]:
    """The output layers: by name, else by an embedding's shape, else as the last outer layer."""
    if named := [
        x for x in layouts if x.is_a(_HEAD) or (x.is_a("lora_[ab]") and x.is_within(_HEAD))
    ]:
        return named
    ensemble = min((len(leaf.layer_axes) for leaf in root.arrays), default=0)
    # A layer whose gradient is `None` has no known shape, but it still is the last.
    sizes = {
        leaf: leaf.shape[:: -1 if axes == MatrixAxes(leaf.axes[1:], leaf.axes[:1]) else 1]
        for leaf, axes in layouts.items()
        if len(shape_of(leaf.value)) in (0, 2 + ensemble)
        and not any(map(_is_part_of_a_block, _modules_around(leaf, root)))
    }
    vocabularies = [x.shape for x in tables if not re.search("pos|wpe", x.path.lower())]
    for shape in vocabularies:
        if len(mirrors := [leaf for leaf in sizes if sizes[leaf] == shape[::-1]]) == 1:
            return mirrors
    if len(layouts) < 2:
        return []
    if inside := [x for x in sizes if x.layer.parent and re.fullmatch(_HEAD, x.layer.parent.name)]:
        return _last_layers(inside)
    depths = {leaf: len(list(leaf.layer.lineage())) for leaf in layouts}
    outermost = min(depths.values())
    outer = [leaf for leaf in sizes if depths[leaf] == outermost]
    if any(leaf.is_a("w?_?(q|qkv|query)(_proj)?") for leaf in outer):
        return []  # These are the parts of an attention layer.
    outer = [leaf for leaf in outer if not any(map(_is_repeated, _modules_around(leaf, root)))]
    # What returns to the embedding's width is read out by the embedding itself.
    widths = {shape[1:] for shape in vocabularies if len(shape) == 2}
    return [leaf for leaf in _last_layers(outer) if sizes[leaf][1:] not in widths]


def roles_of(root: Place, layouts: dict[Place, MatrixAxes | None]) -> dict[Place, Role]:
    """What each leaf is for. A matrix method should train those that are a `"matrix"`."""
    weights = {
        leaf: axes
        for leaf, axes in layouts.items()
        if (leaf.arrays and not leaf.is_vector)
        or (leaf.value is None and leaf.layer is not leaf and not leaf.is_named_vector)
    }
    tables = dict.fromkeys(filter(_is_table, weights))
    layers = {leaf: axes for leaf, axes in weights.items() if leaf not in tables}
    heads = set(_heads(root, layers, list(tables)))

    def role(leaf: Place) -> Role:
        if leaf not in weights:
            return "vector"
        if leaf in tables:
            return "embedding"
        if leaf in heads or "vocab" in leaf.axis_names.values():
            return "head"
        return "matrix" if leaf.arrays and not _is_depthwise(leaf) else "vector"

    return {leaf: role(leaf) for leaf in layouts}
