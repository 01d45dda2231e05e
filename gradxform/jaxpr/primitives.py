"""The one table of JAX's primitives: what the readers of a trace may assume about each.

A primitive that is not listed has no trait, which every reader takes as the safe case.
"""

import enum
from typing import Any


class Trait(enum.Flag):
    """What is known of a primitive."""

    NONE = 0
    ELEMENTWISE = enum.auto()  # An entry of the result depends only on the same of each operand.
    KEEPS_VALUES = enum.auto()  # It returns its operands, with at most another type or placement.
    SLICES = enum.auto()  # It leaves an axis alone if that has one length in all its arrays.
    REDUCES = enum.auto()  # It removes the axes in its parameter `axes`.
    SUMS_DEVICES = enum.auto()  # It adds each entry to the same of other devices.
    CALLS = enum.auto()  # It runs one inner jaxpr on its operands.
    CONTROLS = enum.auto()  # It is a branch or a loop.
    PRINTS = enum.auto()  # It has a side effect, but changes no number.
    # What XLA's CPU compiler does with it.
    FUSES_INTO_LOOP = enum.auto()  # It joins the loop that reads its result.
    FUSES_INTO_SUM = enum.auto()  # It joins a sum too.
    COSTLY = enum.auto()  # Its result is stored, not recomputed, if two loops read it.


_LOOP = Trait.FUSES_INTO_LOOP
_SUM = _LOOP | Trait.FUSES_INTO_SUM
_TABLE = [
    (Trait.ELEMENTWISE | _SUM, "abs add clamp max min mul neg square sub"),
    (Trait.ELEMENTWISE | _SUM, "convert_element_type stop_gradient"),
    (Trait.ELEMENTWISE | _SUM | Trait.COSTLY, "div sqrt"),
    (Trait.ELEMENTWISE | _LOOP | Trait.COSTLY, "atan2 cbrt exp log pow rsqrt tanh"),
    (Trait.ELEMENTWISE | _LOOP, "eq ge gt le lt ne and not or xor integer_pow select_n sign"),
    (Trait.ELEMENTWISE | _LOOP, "bitcast_convert_type shift_left shift_right_logical"),
    (Trait.ELEMENTWISE, "add_any ceil floor is_finite nextafter reduce_precision rem round"),
    (Trait.ELEMENTWISE, "exp2 expm1 log1p logistic erf erf_inv erfc complex conj imag real"),
    (Trait.ELEMENTWISE, "acos acosh asin asinh atan atanh cos cosh sin sinh tan"),
    (Trait.ELEMENTWISE, "bessel_i0e bessel_i1e digamma igamma igammac lgamma polygamma zeta"),
    (Trait.ELEMENTWISE, "clz population_count shift_right_arithmetic"),
    (Trait.ELEMENTWISE | Trait.KEEPS_VALUES, "copy name"),
    (Trait.KEEPS_VALUES, "device_put optimization_barrier pvary reshard sharding_constraint stage"),
    (Trait.SLICES, "concatenate dynamic_slice dynamic_update_slice slice split"),
    (Trait.REDUCES, "reduce_max reduce_min reduce_sum"),
    (Trait.SUMS_DEVICES, "psum psum_invariant"),
    (Trait.CALLS | _SUM, "custom_jvp_call jit"),
    (Trait.CALLS, "checkpoint closed_call custom_vjp_call remat2"),
    (Trait.CONTROLS, "cond scan while"),
    (Trait.PRINTS, "debug_callback debug_print"),
    (_SUM, "broadcast_in_dim"),
    (_LOOP, "iota"),
]
_TRAITS = {name: traits for traits, names in _TABLE for name in names.split()}


def has_trait(eqn: Any, trait: Trait) -> bool:
    """Whether the primitive of an equation has `trait`."""
    return trait in _TRAITS.get(eqn.primitive.name, Trait.NONE)


def names_with(trait: Trait) -> frozenset[str]:
    """The primitives that have `trait`."""
    return frozenset(name for name, traits in _TRAITS.items() if trait in traits)


def called_jaxpr(eqn: Any) -> Any:
    """The jaxpr that an equation with `Trait.CALLS` runs."""
    return eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"]


def scan_counts(eqn: Any) -> tuple[int, int]:
    """How many operands of a `scan` are constants, and how many after those are carried."""
    body = eqn.params["jaxpr"]

    def unstacked(outside: Any, inside: Any) -> int:
        return sum(x.aval.ndim == y.ndim for x, y in zip(outside, inside, strict=True))

    carried = unstacked(eqn.outvars, body.out_avals)
    return unstacked(eqn.invars, body.in_avals) - carried, carried
