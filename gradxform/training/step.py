"""`train_step`: the gradient, the update and its application, as one pure function."""

import dataclasses
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.base.checks import blaming, require
from gradxform.base.numerics import cast, is_inexact, widen
from gradxform.base.trees import gradient_point, is_leaf, slash_paths, states_in
from gradxform.base.types import GradientTransformation, Mask, Tree
from gradxform.core.applying import apply_updates
from gradxform.core.calling import accepted, as_stage
from gradxform.core.pair import Recorded
from gradxform.inspection.table import Table
from gradxform.jaxpr import backward_passes, update_in_backward
from gradxform.training.microbatches import Microbatched
from gradxform.training.objective import Objective, arrays_of, filled_from
from gradxform.wrappers.loss_scaling import LossScalingState, scale_loss


@dataclasses.dataclass(frozen=True, eq=False)
class TrainStep:
    """What `train_step` returns. Its fields are that function's arguments."""

    tx: GradientTransformation
    loss: Callable[..., Any]
    has_aux: bool
    microbatches: int
    weight: Callable[..., Any] | None
    in_backward: bool
    tables: Mask
    data_axes: tuple[str, ...]

    __name__ = "train_step"  # For `jit` to name the program by.

    def __call__(self, params: Tree, state: Any, *batch: Any, **extra: Any) -> tuple[Any, Any, Any]:
        """The new parameters, the new state, and the value or `(value, aux)` before the step."""
        with blaming("train_step"):
            backward, update, old = self._halves(params, state, batch, extra)
            if self.in_backward:
                (arrays, state), result = update_in_backward(backward, update, old)
            else:
                (arrays, state), result = update(old, *backward(old))
        return filled_from(arrays, params), state, result if self.has_aux else result[0]

    def describe(self, params: Tree, state: Any, *batch: Any, **extra: Any) -> Table:
        """A row for each trained leaf: whether it is updated in the backward pass, or why not.

        It takes the step's own arguments, whose arrays may be abstract, and runs nothing.
        """
        rows, arguments = list[list[str]](), (params, state, batch, extra)

        def trace(arrays: Any) -> None:
            backward, update, old = self._halves(*filled_from(arrays, arguments))
            answers = backward_passes(backward, update, old)
            leaves = jax.tree.leaves(gradient_point(old[0]), is_leaf)
            named = zip(
                slash_paths(answers), jax.tree.leaves(answers, is_leaf), leaves, strict=True
            )
            for path, answer, p in named:
                if is_inexact(p):
                    rows.append([path, *self._verdict(answer), f"{p.size:,}"])

        with blaming("train_step"):
            jax.eval_shape(trace, arrays_of(arguments))
        return Table(["leaf", "updated", "why", "entries"], rows, text_columns=3)

    def _verdict(self, answer: Any) -> tuple[str, str]:
        if not self.in_backward:
            return "afterwards", "`in_backward` is off"
        if not isinstance(answer, int):
            return "afterwards", answer if isinstance(answer, str) else "its gradient is sparse"
        return f"in backward pass {answer}", "it waits for a sum over all layers" * (answer > 1)

    def _halves(self, params: Tree, state: Any, batch: Any, extra: dict[str, Any]) -> Any:
        """The step as `update(old, *backward(old))`, and `old`: the arrays that it replaces."""
        require(
            any(map(is_inexact, jax.tree.leaves(arrays_of(params)))),
            "`params` has no real or complex array. Call `step(params, state, *batch)`.",
        )
        objective: Any = Objective(self.loss, self.has_aux, self.tables, gradient_point(params))
        if self.microbatches > 1:
            options = self.microbatches, self.weight, self.data_axes, self.in_backward
            objective = Microbatched(objective, *options)

        def gradient(point: Tree, scale: Any) -> tuple[Tree, Any]:
            grads, result = objective.gradient(point, batch, scale)
            return jax.tree.map(_zeros_if_integer, point, grads), result

        def backward(old: Any) -> tuple[Tree, Any]:
            return gradient(gradient_point(old[0]), _loss_scale(old[1]))

        def update(old: Any, grads: Tree, result: Any) -> tuple[Any, Any]:
            (params, state), scale = old, _loss_scale(old[1])

            # A line search passes on the arguments that it does not use. Optax's wants them named.
            def value_fn(point: Tree, obj_fn: Any = None, grad_fn: Any = None, **_: Any) -> Any:
                return objective(point, batch)[0]

            def grad_fn(point: Tree, *_: Any) -> Tree:
                return _unscaled(gradient(point, scale)[0], scale)

            needs = {"value": result[0], "grad": _unscaled(grads, scale), "grad_fn": grad_fn}
            needs |= {"value_fn": value_fn, "obj_fn": value_fn} | extra
            if not isinstance(self.tx, Recorded):
                needs = accepted(as_stage(self.tx), needs)
            updates, state = as_stage(self.tx).update(grads, state, params, **needs)
            return (apply_updates(params, updates), state), result

        return backward, update, (arrays_of(params), state)


def _loss_scale(state: Any) -> Any:
    return scale_loss(1.0, state) if states_in(state, LossScalingState) else None


def _unscaled(grads: Tree, scale: Any) -> Tree:
    if scale is None:
        return grads
    return jax.tree.map(
        lambda g: widen(g) * cast(1 / scale, widen(g).dtype) if is_inexact(g) else g, grads
    )


def _zeros_if_integer(p: Any, g: Any) -> Any:
    """Other libraries' stages cannot take `None` for a leaf that they keep state for."""
    return jnp.zeros_like(p) if g is None and jax.dtypes.issubdtype(p.dtype, jnp.integer) else g


def train_step(
    tx: GradientTransformation,
    loss: Callable[..., Any],
    has_aux: bool = False,
    microbatches: int = 1,
    weight: Callable[..., Any] | None = None,
    in_backward: bool = False,
    *,
    tables: Mask = None,
    data_axes: str | Sequence[str] = (),
) -> TrainStep:
    """A pure `step(params, state, *batch)` that returns `(params, state, value)`.

    Under every option, it gives the numbers of `jax.value_and_grad`, `tx.update` and
    `apply_updates` on the whole batch. Compile it with `jax.jit(step, donate_argnums=(0, 1))`.

    It scales the loss for `with_loss_scaling`, conjugates complex gradients, and passes `value`,
    `grad`, `value_fn`, `obj_fn`, `grad_fn` and its own keywords to the stages that take them.
    Integer leaves, and leaves that are not arrays, pass through.

    Args:
        tx: The optimizer. `state` is `tx.init(params)`.
        loss: `loss(params, *batch)` returns a real scalar.
        has_aux: Whether it returns `(value, aux)`, as the step then does in place of `value`.
        microbatches: Into how many pieces to cut the first axis of the batch's arrays. The loss
            must be a mean over that axis. In `aux`, floats are averaged, integers are added up,
            and arrays with an entry for each example are joined.
        weight: `weight(*piece)` is what the loss of a piece is a mean over, such as its number of
            tokens. By default, pieces count alike.
        in_backward: Update layers stacked for `scan` inside the backward pass, so that their
            gradient is never stored. A global norm or a finiteness check takes a second pass.
            `step.describe(params, state, *batch)` shows what happens to each leaf.
        tables: The leaves whose gradients are `SparseRows`, as in `sparse_value_and_grad`.
        data_axes: Auto mesh axes that split the batch but no parameter. Micro-batches are then
            summed over them once a step. Explicit axes are read from the arrays' types.
    """
    with blaming("train_step"):
        require(
            not callable(tx) or hasattr(tx, "update") or not hasattr(loss, "update"),
            "pass the optimizer first, and then the loss.",
        )
        as_stage(tx)
        require(callable(loss), f"`loss` must be a function, but is {loss!r}.")
        require(weight is None or callable(weight), f"`weight` must be a function, not {weight!r}.")
        require(
            isinstance(microbatches, numbers.Integral) and microbatches >= 1,
            f"`microbatches` must be a whole number >= 1, but is {microbatches!r}.",
        )
    axes = (data_axes,) if isinstance(data_axes, str) else tuple(data_axes)
    return TrainStep(tx, loss, has_aux, int(microbatches), weight, in_backward, tables, axes)
