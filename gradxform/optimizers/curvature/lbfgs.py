"""Limited-memory BFGS."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradxform.extend import (
    AnyTransformation,
    Array,
    Count,
    GradientTransformation,
    Rate,
    Slot,
    Stage,
    Tree,
    bare,
    bounded_or_nan,
    cast,
    chain,
    global_dot,
    global_norm,
    gradient_point,
    identity,
    require,
    require_state,
    safe_increment,
    split_like,
    transformation,
    zero_count,
)
from gradxform.optimizers.curvature.linesearch import TrainedLeaves, scalar_dtype, zero_gradient
from gradxform.optimizers.curvature.zoom import scale_by_zoom_linesearch
from gradxform.transforms.scaling import scale_by_learning_rate


class ScaleByLBFGSState(NamedTuple):
    """The count, the last point and gradient, and ring buffers of `s`, `y` and `1 / <s, y>`."""

    count: Array  # type: ignore[assignment]
    params: Tree
    updates: Tree
    diff_params_memory: Tree
    diff_updates_memory: Tree
    weights_memory: Array


def _ratio(top: Any, bottom: Array, otherwise: float) -> Array:
    """`top / bottom` where that is finite, with finite derivatives where it is not."""
    is_defined = (bottom != 0) & jnp.isfinite(top / jnp.where(bottom != 0, bottom, 1))
    return jnp.where(is_defined, top / jnp.where(is_defined, bottom, 1), otherwise)


def _two_loops(
    g: list[Array], s: list[Array], y: list[Array], weights: Array, gamma: Array, order: Array
) -> list[Array]:
    """`H g`, where `order` lists the rows of `s` and `y` from the oldest."""

    def coefficient(memory: list[Array], row: Array, vector: list[Array]) -> Array:
        return weights[row] * global_dot([x[row] for x in memory], vector)

    def added(vector: list[Array], factor: Array, memory: list[Array], row: Array) -> list[Array]:
        return [
            split_like(cast(v + factor * x[row], v.dtype), v)
            for v, x in zip(vector, memory, strict=True)
        ]

    # Each turn ends on the next one's inner product, so that one kernel can do both.
    def backward(carry: Any, rows: Any) -> tuple[Any, Array]:
        q, alpha = carry
        q = added(q, -alpha, y, rows[0])
        return (q, coefficient(s, rows[1], q)), alpha

    def forward(carry: Any, item: Any) -> tuple[Any, None]:
        (r, factor), (row, next_row, next_alpha) = carry, item
        r = added(r, factor, s, row)
        return (r, next_alpha - coefficient(y, next_row, r)), None

    older, newer = order[:-1], order[1:]
    start = g, coefficient(s, order[-1], g)
    (q, alpha), alphas = jax.lax.scan(backward, start, (newer, older), reverse=True)
    r = [gamma * x for x in added(q, -alpha, y, order[0])]
    start = r, alpha - coefficient(y, order[0], r)
    (r, factor), _ = jax.lax.scan(forward, start, (older, newer, alphas))
    return added(r, factor, s, order[-1])


@transformation
def scale_by_lbfgs(
    memory_size: Count = 10, scale_init_precond: bool = True
) -> GradientTransformation:
    """Multiply the gradient by `H`, an estimate of the inverse Hessian from the last few steps.

    `H` starts as `gamma I`. Each remembered change `s` of the parameters and `y` of the gradient,
    from the oldest, then makes it

        H = (I - s yᵀ / <s, y>) H (I - y sᵀ / <s, y>) + s sᵀ / <s, y>

    `H` is positive definite while every `<s, y>` is positive. A convex loss ensures that, and so
    does `scale_by_zoom_linesearch`; with neither, the result may point uphill.

    Nocedal and Wright, "Numerical optimization", 2006, algorithms 7.4 and 7.5.

    Args:
        memory_size: How many pairs to remember. Each is twice the size of the parameters.
        scale_init_precond: Take `gamma = <s, y> / <y, y>` from the newest pair, and
            `min(1, 1 / |g|)` at the first step. Otherwise `gamma = 1`.
    """

    def init(params: Tree) -> ScaleByLBFGSState:
        def rows(param: Any) -> Array:
            zeros = Slot().first_value(param)
            return jnp.broadcast_to(zeros, (int(memory_size), *zeros.shape))

        params = gradient_point(params)
        return ScaleByLBFGSState(
            zero_count(),
            zero_gradient(params),
            zero_gradient(params),
            jax.tree.map(rows, bare(params)),
            jax.tree.map(rows, bare(params)),
            jnp.zeros(int(memory_size), scalar_dtype(params)),
        )

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        require_state(state, ScaleByLBFGSState)
        size = len(state.weights_memory)
        require(size == memory_size, f"`state` was made with `memory_size={size}`: use the same.")
        leaves, is_first = TrainedLeaves(updates, params), state.count == 0
        order = (state.count % size + jnp.arange(size, dtype=jnp.int32)) % size

        def remember(now: list[Array], last: Tree, memory: Tree) -> list[Array]:
            pairs = zip(now, leaves.pick(last, "`state`"), strict=True)
            changes = [cast(jnp.where(is_first, 0, a - b), b.dtype) for a, b in pairs]
            pairs = zip(leaves.pick(memory, "`state`"), changes, strict=True)
            return [jnp.asarray(rows).at[order[-1]].set(x) for rows, x in pairs]

        point, g = leaves.point, leaves.updates
        all_s = remember(point, state.params, state.diff_params_memory)
        all_y = remember(list(map(bounded_or_nan, g)), state.updates, state.diff_updates_memory)
        # The barriers put the work in an order in which each array can overwrite its predecessor:
        # the memory, the last point and gradient, and then the parameters. XLA would put off a
        # plain copy of the point until the end, so this multiplies by a one that it cannot see.
        all_s, all_y, point, g, one = jax.lax.optimization_barrier((all_s, all_y, point, g, 1.0))
        point, g = jax.lax.optimization_barrier(
            ([one * x for x in point], list(map(bounded_or_nan, g)))
        )
        s, y = ([rows[order[-1]] for rows in memory] for memory in (all_s, all_y))
        weights = jnp.asarray(state.weights_memory)
        curvature = cast(global_dot(s, y), weights.dtype)
        weights = weights.at[order[-1]].set(_ratio(1, curvature, 0))

        gamma = jnp.ones((), weights.dtype)
        if scale_init_precond:
            length = global_norm(y)  # Its square could overflow.
            later = _ratio(_ratio(curvature, length, 0), length, 1)
            gamma = jnp.where(is_first, 1 / jnp.maximum(global_norm(g), 1), later)
        direction = _two_loops(g, all_s, all_y, weights, gamma, order)
        return leaves.put(direction, leaves.leaves.tree), ScaleByLBFGSState(
            safe_increment(state.count),
            leaves.put(point, state.params),
            leaves.put(g, state.updates),
            leaves.put(all_s, state.diff_params_memory),
            leaves.put(all_y, state.diff_updates_memory),
            weights,
        )

    return Stage(init, update, yields="direction")


_ZOOM = scale_by_zoom_linesearch(20, initial_guess_strategy="one")


@transformation
def lbfgs(
    learning_rate: Rate | None = None,
    memory_size: Count = 10,
    scale_init_precond: bool = True,
    linesearch: AnyTransformation | None = _ZOOM,
) -> GradientTransformation:
    """L-BFGS: `scale_by_lbfgs`, the learning rate (1 if `None`), then `linesearch`.

    It is for losses without noise. The line search needs the loss itself:

        value, grad = value_and_grad_from_state(f)(params, state=state)
        updates, state = tx.update(grad, state, params, value=value, grad=grad, value_fn=f)

    Liu and Nocedal, "On the limited memory BFGS method for large scale optimization", 1989.
    """
    return chain(
        scale_by_lbfgs(memory_size, scale_init_precond),
        scale_by_learning_rate(1.0 if learning_rate is None else learning_rate),
        identity() if linesearch is None else linesearch,
    )
