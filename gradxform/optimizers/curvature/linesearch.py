"""What the line searches share: the loss along a line, and reuse of what they found."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from gradxform.extend import (
    Array,
    Domain,
    Leaves,
    Refusal,
    Scalar,
    Slot,
    Tree,
    WrongType,
    cast,
    checked_updates,
    dtype_of,
    global_dot,
    gradient_point,
    has_narrow_leaves,
    is_trained,
    map_updates,
    multiply,
    numeric_part,
    real_dtype,
    require,
    require_params,
    widen,
    working_dtype,
)

Growth: TypeAlias = Annotated[Scalar, Domain("a number >= 1", lambda x: x >= 1)]


class TrainedLeaves:
    """The trained leaves of updates and parameters, as lists in working precision."""

    def __init__(self, updates: Tree, params: Tree) -> None:
        self.leaves = Leaves(checked_updates(updates, require_params(params)))
        self.params = self.leaves.align_params(params)
        self.indices = [
            index for index, u in enumerate(self.leaves.values) if is_trained(u, self.params[index])
        ]
        self.updates = [self.leaves.values[index] for index in self.indices]
        self.point = [widen(self.params[index]) for index in self.indices]

    def pick(self, tree: Tree, name: str) -> list[Any]:
        """The counterparts in another tree."""
        values, _ = self.leaves.align_state(tree, name)
        return [values[index] for index in self.indices]

    def put(self, values: list[Any], tree: Tree) -> Tree:
        """`tree` with `values` in place of its trained leaves, in the dtypes that those had."""
        merged, rebuild = self.leaves.align_state(tree, "`state`")
        for index, value in zip(self.indices, values, strict=True):
            merged[index] = cast(value, dtype_of(merged[index]))
        return rebuild(merged)


class Point(NamedTuple):
    """A step size `a`, with `f(p + a u)` and its derivative by `a`."""

    step: Array
    value: Array
    slope: Array


class Line(TrainedLeaves):
    """The objective along the updates. `origin` and `grad` describe it at the parameters."""

    def __init__(
        self, updates: Tree, params: Tree, value: Any, grad: Tree, value_fn: Any, extra: Any
    ) -> None:
        super().__init__(updates, params)
        require(jnp.shape(value) == (), f"`value` must be a scalar, not {jnp.shape(value)}.")
        _require_callable(value_fn, extra)
        self.dtype = scalar_dtype(params)
        self._objective = lambda x: cast(
            value_fn(self.put(x, gradient_point(params)), **extra), self.dtype
        )
        # The caller has conjugated a complex gradient; the state holds it as JAX returns it.
        grad = map_updates(jnp.conj, numeric_part(grad), params)
        self.grad = self._like_point(self.pick(grad, "`grad`"))
        self.origin = self._point(0, value, self.grad)

    def _like_point(self, values: list[Any]) -> list[Array]:
        return [cast(x, p.dtype) for x, p in zip(values, self.point, strict=True)]

    def _point(self, step: Any, value: Any, grad: list[Array]) -> Point:
        slope = global_dot([g.conj() for g in grad], self.updates)
        return Point(*(cast(x, self.dtype) for x in (step, value, slope)))

    def _moved(self, step: Array) -> list[Array]:
        return self._like_point(
            [p + step * u for p, u in zip(self.point, self.updates, strict=True)]
        )

    def value(self, step: Array) -> Array:
        """The objective after a step of this size."""
        return self._objective(self._moved(jax.lax.stop_gradient(step)))

    def probe(self, step: Array) -> tuple[Point, list[Array]]:
        """The same with its slope, and the gradient there."""
        step = jax.lax.stop_gradient(step)
        value, grad = jax.value_and_grad(self._objective)(self._moved(step))
        return self._point(step, value, grad), grad

    def scaled(self, step: Array) -> Tree:
        """The updates times the step size, which derivatives treat as a constant."""
        params = self.leaves.rebuild(self.params)
        return map_updates(multiply, self.leaves.tree, params, jax.lax.stop_gradient(step))


def _require_callable(value_fn: Any, extra: dict[str, Any]) -> None:
    require(callable(value_fn), "`value_fn` must be the function from parameters to the loss.")
    try:
        inspect.signature(value_fn, follow_wrapped=False).bind(None, **extra)
    except TypeError as error:
        raise WrongType(
            f"cannot call `value_fn(params, **extra)` with the extra arguments {list(extra)}: "
            f"{error}. Pass `update` exactly the keywords that `value_fn` takes."
        ) from None


def scalar_dtype(params: Tree) -> Any:
    """The dtype of step sizes and values."""
    return real_dtype(working_dtype(*jax.tree.leaves(params)))


def zero_gradient(params: Tree) -> Tree:
    """Room for a gradient in the state."""
    return jax.tree.map(Slot().first_value, gradient_point(params))


def choose(condition: Array, if_true: Tree, if_false: Tree) -> Tree:
    """`where` on trees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def violation(excess: Array, is_valid: Any = True) -> Array:
    """By how much `excess <= 0` fails: by the largest number, where that cannot be told."""
    worst = jnp.finfo(excess.dtype).max
    return jnp.where(is_valid & ~jnp.isnan(excess), jnp.clip(excess, 0, worst), worst)


def _is_search_state(node: Any) -> bool:
    return isinstance(node, tuple) and {"value", "grad"} <= set(getattr(node, "_fields", ()))


def value_and_grad_from_state(value_fn: Callable[..., Scalar]) -> Callable[..., tuple[Array, Tree]]:
    """`jax.value_and_grad(value_fn)`, reusing what the last line search found at the new point.

    Call the result as `f(params, *args, state=state, **kwargs)`. The loss must be the same function
    at every step, and the search's updates must have been applied as they were. It computes anew
    before the first search, and for half-precision parameters, which rounding has moved since.
    """

    def value_and_grad(params: Tree, *args: Any, state: Any, **kwargs: Any) -> tuple[Array, Tree]:
        found = [n for n in jax.tree.leaves(state, _is_search_state) if _is_search_state(n)]
        if len(found) != 1 or found[0].grad is None:
            raise Refusal(
                f"`state` must hold one line search that stores its gradient, but holds "
                f"{len(found)} searches. Use `scale_by_zoom_linesearch`, or "
                "`scale_by_backtracking_linesearch(..., store_grad=True)`.",
                ("value_and_grad_from_state",),
            )
        stored = found[0].value, found[0].grad

        def compute() -> tuple[Array, Tree]:
            value, grad = jax.value_and_grad(value_fn)(params, *args, **kwargs)
            return cast(value, dtype_of(stored[0])), grad

        if has_narrow_leaves(params):
            return compute()
        return jax.lax.cond(jnp.isfinite(stored[0]), lambda: stored, compute)

    return value_and_grad
