"""Functions that return their argument, but change which loops XLA makes.

A CPU writes one array in each loop and a GPU several, so most of these act on one kind only.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.base.types import Array


@jax.jit
def unmerged(values: Any) -> Any:
    """`values`, but XLA will not merge arithmetic on them with the same on the originals."""
    return jax.lax.platform_dependent(
        values, cpu=jax.lax.optimization_barrier, default=lambda same: same
    )


@jax.jit
def readable_twice(x: Array) -> Array:
    """`x` as a product. XLA stores a quotient that two operations read, but not a product."""
    return x * unmerged(jnp.ones((), x.dtype))


@jax.jit
def computed_after(earlier: list[Array], x: Array) -> Array:
    """`x`, but not before `earlier` are computed, so that it may overwrite their inputs."""

    def waiting() -> Array:
        firsts = [each[(0,) * each.ndim].real for each in earlier]
        # Never true, which only the last stage of the compiler can tell.
        never = sum((first > 0) & (first < 0) for first in firsts) > 0
        return jnp.where(never, jnp.zeros_like(x), x)

    if any(not jax.typeof(each).sharding.mesh.empty for each in earlier):
        return x  # One entry of a sharded array would take communication.
    return jax.lax.platform_dependent(cpu=waiting, default=lambda: x)


@jax.jit
def in_place_of(old: Array, x: Array) -> Array:
    """`x`, as if made from `old`. A GPU's kernel overwrites an input only with such a result."""

    def chosen() -> Array:
        return jnp.where(jax.lax.optimization_barrier(False), old, x)

    return jax.lax.platform_dependent(cuda=chosen, default=lambda: x)


def stored(compute: Callable[[], Array], natural: Array) -> Array:
    """`compute()`, which XLA will not fuse into its readers on any device.

    `natural` is any traced number that is not negative, such as a loop's index.
    """

    def in_a_branch() -> Array:  # The CPU's compiler drops barriers before it fuses.
        return jax.lax.cond(natural >= 0, compute, lambda: jnp.zeros_like(compute()))

    return jax.lax.platform_dependent(
        cpu=in_a_branch, default=lambda: jax.lax.optimization_barrier(compute())
    )
