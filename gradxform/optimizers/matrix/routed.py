"""An optimizer for a whole model: a matrix method for its hidden matrices, AdamW for the rest."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, ParamSpec

import jax

from gradxform.extend import (
    GradientTransformation,
    Mask,
    MaskedState,
    Member,
    Rate,
    Refusal,
    Scalar,
    Stage,
    Tree,
    chain,
    is_zero,
    lift,
    stage,
    transformation,
)
from gradxform.optimizers.matrix.roles import Role
from gradxform.optimizers.matrix.routing import (
    Part,
    is_function,
    matrix_routes,
    model_of,
    moments_by_leaf,
)
from gradxform.transforms.scaling import scale_by_learning_rate
from gradxform.transforms.weight_decay import add_decayed_weights
from gradxform.wrappers.masks import masked, partition

P = ParamSpec("P")


class Stepping(NamedTuple):
    """What makes a direction into a step: decoupled weight decay, then the learning rate."""

    learning_rate: Rate
    weight_decay: Rate
    weight_decay_mask: Mask

    def at_rate(self, learning_rate: Rate | None) -> "Stepping":
        """The same with another learning rate, if one is given."""
        return self if learning_rate is None else self._replace(learning_rate=learning_rate)

    def along(self, directions: list[GradientTransformation], decaying: Tree = True) -> Any:
        """The whole chain. `decaying` is the mask to use if the user gave none."""
        rate, mask = self.weight_decay, self.weight_decay_mask
        if mask is None and not (is_zero(rate) or all(jax.tree.leaves(decaying))):
            decay = _decay_except_vectors(rate, decaying)
        else:
            decay = add_decayed_weights(rate, None if mask is True else mask)
        return chain(*directions, decay, scale_by_learning_rate(self.learning_rate))


@transformation
def _decay_except_vectors(weight_decay: Rate, mask: Mask) -> GradientTransformation:
    """`add_decayed_weights` with a mask, but with the state that it has without one.

    A checkpoint then does not depend on which leaves the default spares.
    """
    inner = stage(add_decayed_weights(weight_decay, mask))

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        updates, state = inner.update(updates, MaskedState(state), params, **extra)
        return updates, state.inner_state

    return Stage(
        lambda params: inner.init(params).inner_state,
        update,
        yields="gradient",
        rules=inner.traits.rules.inner_state,
        takes_sparse_rows=True,
        takes_gate=True,
        members=lambda state, params: _members(inner, MaskedState(state), params),
    )


_decay_except_vectors.__name__ = "add_decayed_weights"  # What `describe` calls it.


@transformation
def _scale_by_role(factor: Scalar) -> GradientTransformation:
    """`scale`, but no part of the learning rate that `current_learning_rate` reports."""
    return lift(lambda g: factor * g, yields="gradient")


_scale_by_role.__name__ = "scale"


def _members(tx: Stage, state: Any, params: Tree) -> list[Member]:
    return tx.traits.members(state, params) if tx.traits.members else []


def _for_the_model(
    build: Callable[[Part], GradientTransformation],
    example: GradientTransformation,
    explain: Callable[[Part, Any], None] = lambda part, state: None,
) -> Stage:
    """`build(part)`, once the parameters are known. Until then, `example` stands in for it.

    Where an update is refused, `explain` may raise a clearer refusal.
    """

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        part = Part(model_of(updates, state, params))
        built = stage(build(part))
        try:
            return built.update(updates, state, params, **extra)
        except Refusal:
            explain(part, state)
            raise

    def members(state: Any, params: Tree) -> list[Member]:
        return _members(stage(example if params is None else build(Part(params))), state, params)

    return Stage(
        lambda params: stage(build(Part(params))).init(params),
        update,
        yields="direction",
        takes_sparse_rows=True,
        takes_gate=True,
        members=members,
    )


def resolving_axes(
    factory: Callable[P, GradientTransformation],
) -> Callable[P, GradientTransformation]:
    """Call a function given as `axes` first, so that the rest of the update is still compiled."""
    recorded: Any = transformation(factory)

    @functools.wraps(factory)
    def resolving(*args: P.args, **kwargs: P.kwargs) -> GradientTransformation:
        def build(part: Part) -> GradientTransformation:
            axes = part.leaves.rebuild(part.given_routes(kwargs["axes"]))
            return recorded(*args, **kwargs | {"axes": axes})

        built = factory(*args, **kwargs)
        return _for_the_model(build, built) if is_function(kwargs["axes"]) else built

    return resolving


def routed(
    name: str,
    directions: Callable[[Tree], list[GradientTransformation]],
    steps: Stepping,
    adam: GradientTransformation,
    adam_steps: Stepping,
    routes: Mask,
    scales: Mapping[Role, Scalar] | None = None,
) -> GradientTransformation:
    """Step along `directions(axes)` in the leaves with a route, labelled `name`; else `adam`.

    `scales` multiplies Adam's steps in the leaves of some roles.
    """

    def grouped(axes: Tree, labels: Tree, decaying: Tree, roles: Tree) -> GradientTransformation:
        scaling = [
            masked(
                _scale_by_role(factor), jax.tree.map(functools.partial(operator.eq, role), roles)
            )
            for role, factor in (scales or {}).items()
        ]
        groups: Any = {
            name: steps.along(directions(axes)),
            "adam": adam_steps.along([adam, *scaling], decaying),
        }
        return partition(groups, labels)

    def routes_of(part: Part) -> list[Any]:
        is_default = routes is None or routes is matrix_routes
        return part.default_routes() if is_default else part.given_routes(routes)

    def build(part: Part) -> GradientTransformation:
        axes, tree_of, decaying = routes_of(part), part.leaves.rebuild, True
        if adam_steps.weight_decay_mask is None:
            decaying = tree_of(not leaf.is_vector for leaf in part.readings)
        labels = tree_of("adam" if x is None else name for x in axes)
        return grouped(tree_of(axes), labels, decaying, tree_of(x.role for x in part.readings))

    def explain(part: Part, state: Any) -> None:
        saved = getattr(state, "inner_states", {}).get(name)
        for moments in moments_by_leaf(saved, part.leaves):
            for leaf, route, moment in zip(part.readings, routes_of(part), moments, strict=True):
                if moment is not None and bool(route) != bool(jax.tree.leaves(moment)):
                    now, then = (name, "AdamW") if route else ("AdamW", name)
                    raise Refusal(
                        f"{leaf.path!r} is routed to {now}, but `state` was made with it routed "
                        f"to {then}. Pass the earlier routes as `routes=`, or carry the state over "
                        "with `convert_state(state, tx, params)`."
                    ) from None

    # Building an example also makes the members refuse bad arguments now, not at the first step.
    example = grouped(None, name, True, "matrix")
    shares_rate = steps.learning_rate is adam_steps.learning_rate
    return _for_the_model(build, example, explain).declaring(yields="step", shares_rate=shares_rate)
