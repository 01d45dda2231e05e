"""Sharpness-aware minimisation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradxform.extend import (
    AnyTransformation,
    Array,
    Count,
    GradientTransformation,
    Slot,
    Tree,
    cast,
    checked_updates,
    either,
    fitted,
    gradient_point,
    is_inexact,
    map_trained,
    require_params,
    require_state,
    split_like,
    stage,
    transformation,
    zero_count,
)


class SAMState(NamedTuple):
    """The climbing steps taken, both optimizers' states, and the parameters before the climb."""

    steps_since_sync: Array
    opt_state: Any
    adv_state: Any
    cache: Tree


@transformation
def sam(
    optimizer: AnyTransformation,
    adv_optimizer: AnyTransformation,
    sync_period: Count = 2,
    reset_state: bool = True,
    opaque_mode: bool = False,
    batch_axis_name: str | None = None,
) -> GradientTransformation:
    """Climb to a worse point nearby, and descend from the start along the gradient found there.

    The paper's method, with radius `rho`, is `sam(sgd(lr), chain(normalize(), sgd(rho)))`.

    Foret et al., "Sharpness-aware minimization for efficiently improving generalization", 2021.

    Args:
        optimizer: Takes the descending step.
        adv_optimizer: An optimizer whose steps are reversed, to climb.
        sync_period: One more than the number of climbing steps.
        reset_state: Whether each climb starts `adv_optimizer` afresh.
        opaque_mode: If false, each call takes one step, so the parameters are off their path
            except after every `sync_period` calls. If true, a call does the whole climb, and needs
            `grad_fn=`, a function of the parameters and the climbing step's index.
        batch_axis_name: In opaque mode, the mapped axis to average `grad_fn`'s results over.
    """
    descent, ascent = stage(optimizer), stage(adv_optimizer)

    def init(params: Tree) -> SAMState:
        params = gradient_point(params)
        cache = None if opaque_mode else Slot("param").first_values(params)
        return SAMState(zero_count(), descent.init(params), ascent.init(params), cache)

    def rested(adv_state: Any, params: Tree) -> Any:
        if not reset_state:
            return adv_state
        # Filled into the old state, whose boxes and sharding a new one might lack.
        old, structure = jax.tree.flatten(adv_state)
        pairs = zip(old, jax.tree.leaves(ascent.init(params)), strict=True)
        return jax.tree.unflatten(structure, [jax.lax.select(False, a, b) for a, b in pairs])

    def whole_climb(
        updates: Tree, state: Any, params: Tree = None, *, grad_fn: Any, **extra: Any
    ) -> tuple[Tree, Any]:
        require_state(state, SAMState)
        params = point = gradient_point(require_params(params))
        adv_state = state.adv_state
        for index in range(int(sync_period) - 1):
            steps, adv_state = ascent.update(updates, adv_state, point, **extra)
            point = fitted(point, map_trained(lambda u, p: p - u, steps, point))
            updates = grad_fn(point, index)
            if batch_axis_name is not None:
                updates = jax.lax.pmean(updates, batch_axis_name)
        steps, opt_state = descent.update(updates, state.opt_state, params, **extra)
        return steps, state._replace(opt_state=opt_state, adv_state=rested(adv_state, params))

    def one_step(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        require_state(state, SAMState)
        params, taken = gradient_point(require_params(params)), state.steps_since_sync
        updates = checked_updates(updates, params)

        def remembered(p: Any, old: Any) -> Any:
            if not is_inexact(old):
                return old
            return jnp.where(taken == 0, split_like(cast(p, old.dtype), old), old)

        cache = jax.tree.map(remembered, params, state.cache)

        def in_place_of_updates(steps: Tree) -> Tree:
            """The branches must agree in type, and on the leaves that are not trained."""
            return map_trained(
                lambda g, p, u: split_like(cast(u, g.dtype), g), updates, params, steps
            )

        def climb() -> tuple[Tree, Any]:
            steps, adv_state = ascent.update(updates, state.adv_state, params, **extra)
            steps = map_trained(lambda u, p: -u, steps, params)
            return in_place_of_updates(steps), (state.opt_state, adv_state)

        def descend() -> tuple[Tree, Any]:
            start = fitted(params, cache)
            steps, opt_state = descent.update(updates, state.opt_state, start, **extra)
            steps = map_trained(lambda u, p, x: x - p + u, steps, params, cache)
            return in_place_of_updates(steps), (opt_state, rested(state.adv_state, start))

        is_due = taken + 1 >= sync_period
        steps, (opt_state, adv_state) = either(is_due, descend, climb)
        return steps, SAMState(jnp.where(is_due, 0, taken + 1), opt_state, adv_state, cache)

    def descended(old: Any, new: Any, extra: Any) -> Any:
        return new.steps_since_sync == 0

    update = whole_climb if opaque_mode else one_step
    return descent.wrapped(init, update, "opt_state", stepped=descended)
