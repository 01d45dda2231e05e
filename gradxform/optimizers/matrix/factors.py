"""What the preconditioned methods share: a square factor for each side of a matrix."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradxform.extend import (
    Array,
    GradientTransformation,
    Scalar,
    Stage,
    Tree,
    bounded_or_nan,
    largest,
    map_updates,
    moving_average,
    require_state,
)
from gradxform.optimizers.matrix.batches import Matrices
from gradxform.optimizers.matrix.views import adjoint, product


class FactoredMatrixState(NamedTuple):
    """The step count, the gradient's moving average, and the factors of each leaf's matrices."""

    count: Array  # type: ignore[assignment]
    mu: Tree
    factors: Tree


class Factor(NamedTuple):
    """One side of a batch of matrices.

    Attributes:
        gram: The moving average of `g gᴴ` on the left, or of `gᴴ g` on the right.
        cached: What was last worked out from it: eigenvectors, or an inverse root.
    """

    gram: Array
    cached: Array

    @classmethod
    def first(cls, count: int, size: int, dtype: Any) -> "Factor":
        """No gradient yet, and the identity."""
        shape = count, size, size
        return cls(jnp.zeros(shape, dtype), jnp.broadcast_to(jnp.eye(size, dtype=dtype), shape))

    def observe(self, g: Array, decay: Scalar, times: Callable[..., Array] = product) -> "Factor":
        """With `g gᴴ` in the average."""
        return self._replace(gram=moving_average(self.gram, times(g, adjoint(g)), decay))

    def normalised(self) -> tuple[Array, Array]:
        """`gram` over its largest entry, or the identity if that is zero; and the divisor.

        Derivatives stop here, since those of eigenvectors are infinite where eigenvalues meet.
        """
        gram = jax.lax.stop_gradient(self.gram)
        size = largest(jnp.abs(gram), (1, 2), keepdims=True)
        is_zero = size < float(jnp.finfo(size.dtype).tiny) * 2**10
        size = jnp.where(is_zero, 1, size)
        return jnp.where(is_zero, jnp.eye(gram.shape[1], dtype=gram.dtype), gram / size), size


def most_inputs(outputs: int, max_dimension: int) -> int:
    """How many inputs a matrix may have for an orthogonalised step to gain from whitening them.

    That step spans only as many directions as there are outputs. If the inputs are far more, as an
    image's pixels are, whitening gives those directions to the noise of rare inputs.
    """
    return min(8 * outputs, max_dimension)


def decomposing(function: Callable[..., Any], *batches: Array) -> Any:
    """`function(*batches)` for a LAPACK routine, which a CPU runs one matrix at a time.

    JAX 0.10 hands a batch to its thread pool and waits. If every thread is waiting, it hangs.
    """
    return jax.lax.platform_dependent(
        *batches, cpu=lambda *xs: jax.lax.map(lambda x: function(*x), xs), default=function
    )


def _capped(g: Array) -> Array:
    """Small enough that the sum of all its squares is finite. Infinity shows as NaN."""
    return bounded_or_nan(g, (float(jnp.finfo(g.dtype).max) / 8 / max(g.size, 1)) ** 0.5)


def factored(
    rule: Callable[..., tuple[Array, Any]],
    first: Callable[[int, int, int, Any], Any],
    average: GradientTransformation,
    axes: Tree,
    block_size: int | None = None,
    **shared: Scalar,
) -> GradientTransformation:
    """Lift `rule(g, m, factors, t=t, **shared)` on batches, which returns an update and factors."""

    def init(params: Tree) -> FactoredMatrixState:
        factors = Matrices(params, None, axes, block_size).start(first)
        count, mu = average.init(params)
        return FactoredMatrixState(count, mu, factors)

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        require_state(state, FactoredMatrixState)
        updates = map_updates(_capped, updates, params, None)
        means, state = average.update(updates, state, params)
        updates, factors = Matrices(updates, params, axes, block_size, state).map(
            rule, means, held=state.factors, first=first, t=state.count, **shared
        )
        return updates, state._replace(factors=factors)

    return Stage(init, update, yields="direction")
