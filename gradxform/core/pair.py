"""The `@transformation` decorator, and how one transformation calls another."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, Self

import jax
import jax.numpy as jnp

from gradxform.base.checks import Refusal, blaming
from gradxform.base.compiling import as_the_caller_does, compiled, is_compiling
from gradxform.base.numerics import is_narrow
from gradxform.base.trees import all_numeric, numeric_part, structure_of
from gradxform.base.types import GradientTransformation, Tree
from gradxform.core.applying import deliver, in_dtypes_of
from gradxform.core.climbing import refuse_climbing
from gradxform.core.recipe import Recipe, recording
from gradxform.core.visits import is_surveying, survey, visited
from gradxform.core.walk import Leafwise, Plan, gated
from gradxform.sharding.placing import beside
from gradxform.storage.sparse import refuse_sparse_rows, takes_sparse_rows

P = ParamSpec("P")


class Init(Recipe):
    """The `init` of a recorded transformation."""

    def __call__(self, params: Tree) -> Any:
        params = jax.tree.map(_materialise, numeric_part(params))
        if _may_mask(self) and not is_surveying():
            with blaming(self.name):
                refuse_climbing(survey(self.as_stage, params))
        state = self.as_stage(params)
        return state if self.is_traceable else beside(params, state)

    def as_stage(self, params: Tree) -> Any:
        """The same, for a member of a wrapper."""
        if self.is_traceable and not is_surveying():
            return _compiled_init(self.pinned, params)
        return _init(self, params)

    def __repr__(self) -> str:
        return f"{super().__repr__()}.init"


class Update(Recipe):
    """The `update` of a recorded transformation."""

    def __call__(
        self, updates: Tree, state: Any, params: Tree = None, **extra: Any
    ) -> tuple[Tree, Any]:
        arguments = (numeric_part(updates), state, numeric_part(params), extra)
        if self.is_traceable and all_numeric(extra):
            return _compiled_step(self.pinned, *arguments)
        return as_the_caller_does(_step, self, *arguments)

    @takes_sparse_rows  # It answers for the transformation itself.
    def as_stage(
        self, updates: Tree, state: Any, params: Tree = None, **extra: Any
    ) -> tuple[Tree, Any]:
        """The same, with the updates left in working precision for a later stage."""
        if not all_numeric(extra):
            extra = _accepted(self.build()[1], extra)  # Unused functions need not stop `jit`.
        if self.is_traceable and all_numeric(extra):
            return _compiled_update(self.pinned, updates, state, params, extra)
        return _update(self, updates, state, params, extra)

    @functools.cached_property
    def eager_body(self) -> Any:
        """`build()`, kept between eager steps, so with no values of the caller's trace in it."""
        with jax.ensure_compile_time_eval():
            return self.build()

    def __repr__(self) -> str:
        return f"{super().__repr__()}.update"


class Recorded(GradientTransformation):
    """What a `@transformation` returns: a pair that is also a value."""

    init: Init
    update: Update

    def __init_subclass__(cls) -> None:
        cls._register()

    @classmethod
    def _register(cls) -> None:
        # Both halves hold the same hyperparameters, which should be leaves only once.
        jax.tree_util.register_pytree_node(
            cls,
            lambda pair: (pair.update.children, pair.update.blueprint),
            lambda blueprint, children: cls.of(Update(blueprint, children)),
        )

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        """The pair that `recipe` describes."""
        parts = recipe.blueprint, recipe.children
        return tuple.__new__(cls, (Init(*parts), Update(*parts)))

    @property
    def recipe(self) -> Recipe:
        """The call that made it."""
        return self.update

    def _replace(self, **changes: Any) -> GradientTransformation:  # type: ignore[override]
        return GradientTransformation(*self)._replace(**changes)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).of, (self.update,)

    def __repr__(self) -> str:
        return Recipe.__repr__(self.update)


Recorded._register()


def transformation(
    factory: Callable[P, GradientTransformation],
) -> Callable[P, GradientTransformation]:
    """Make a function that returns an `(init, update)` pair return it as a value.

    The result compares, hashes, pickles and prints by its arguments, and is a pytree of its
    floats and arrays. Arguments are checked against annotations such as `Decay`. Calls are
    compiled unless an argument is a plain function or a foreign object, so the body must accept
    traced floats. Updates come back in the parameters' dtypes.
    """
    return recording(factory, Update, Recorded.of)


def is_factory(candidate: Any) -> bool:
    """Whether `candidate` was decorated with `@transformation`."""
    return getattr(candidate, "recipe_kind", None) is Update


def stage(tx: Any) -> GradientTransformation:
    """Any pair, ours or not, made ready to be called from inside a wrapper.

    Its `update` takes any extra arguments, and passes on those that `tx` accepts.
    """
    if isinstance(tx, Recorded):
        return GradientTransformation(tx.init.as_stage, tx.update.as_stage)
    init, update = _halves(tx)
    name = getattr(update, "__qualname__", type(update).__name__).split(".")[0]

    @takes_sparse_rows  # It answers for `tx` itself.
    def foreign_update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> Any:
        with blaming(name):
            refuse_sparse_rows(update, updates)
        # Other libraries size their state for gradients of the parameters' dtype. Float16 is
        # spared, since the cast could overflow or underflow.
        if not any(getattr(p, "dtype", None) == jnp.float16 for p in jax.tree.leaves(params)):
            updates = in_dtypes_of(updates, params)
        with gated(None):  # The pair may keep traces of its own, which must not hold our gate.
            updates, new_state = update(updates, state, params, **_accepted(update, extra))
        return updates, _keep_narrow(new_state, state)

    return GradientTransformation(lambda params: visited(init, params, name), foreign_update)


def planner(tx: Any) -> Callable[[Any], Plan] | None:
    """The function from state to plan, if `tx` treats each leaf on its own."""
    if not isinstance(tx, Recorded):
        update = _halves(tx)[1]
        return update.plan if isinstance(update, Leafwise) else None
    inner = planner(tx.update.build())

    def plan(state: Any) -> Plan:
        assert inner is not None
        with blaming(tx.update.name):
            planned = inner(state)
        for one in planned.passes:
            one.name = one.name or tx.update.name
        return planned

    return inner and plan


def is_in_place(tx: Any) -> bool:
    """Whether the `update` of `tx` is decorated with `in_place`."""
    if isinstance(tx, Recorded):
        return is_in_place(tx.update.build())
    return getattr(_halves(tx)[1], "is_in_place", False)


def _halves(tx: Any) -> tuple[Any, Any]:
    halves = (tx.init, tx.update) if hasattr(tx, "init") and hasattr(tx, "update") else tx
    if isinstance(halves, tuple) and len(halves) == 2 and all(map(callable, halves)):
        return halves
    hint = f" Call it: `{tx.__name__}(...)`." if inspect.isfunction(tx) else ""
    raise Refusal(f"expected a transformation with `init` and `update`, but got {tx!r}.{hint}")


def _keep_narrow(new_state: Any, state: Any) -> Any:
    if structure_of(new_state) != structure_of(state):
        return new_state

    def keep(new: Any, old: Any) -> Any:
        return new.astype(old.dtype) if hasattr(old, "dtype") and is_narrow(old.dtype) else new

    return jax.tree.map(keep, new_state, state)


def _accepted(update: Callable[..., Any], extra: dict[str, Any]) -> dict[str, Any]:
    """The extra arguments that `update` has a parameter for. Refuses if it needs another."""
    if isinstance(update, Leafwise):
        return {}
    if isinstance(getattr(update, "__self__", None), Update):
        return extra  # It picks its own.
    parameters = list(inspect.signature(update).parameters.values())
    for parameter in parameters:
        is_required = parameter.kind is parameter.KEYWORD_ONLY
        if is_required and parameter.default is parameter.empty and parameter.name not in extra:
            raise Refusal(
                f"needs `{parameter.name}`: call `update(grads, state, params, "
                f"{parameter.name}=...)`. Inside one of Optax's wrappers, which drop extra "
                "arguments for other libraries, use `to_optax(tx)`."
            )
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return extra
    return {p.name: extra[p.name] for p in parameters if p.name in extra}


def _may_mask(recipe: Recipe) -> bool:
    """Whether `masked`, or a factory that calls the user's own, is among its arguments."""
    return recipe.name in ("masked", "inject_hyperparams") or any(map(_may_mask, recipe.members))


def _materialise(leaf: Any) -> Any:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jnp.zeros(leaf.shape, leaf.dtype, device=leaf.sharding)
    return leaf


def _init(recipe: Recipe, params: Tree) -> Any:
    built = recipe.build()
    init = built.init.as_stage if isinstance(built, Recorded) else built[0]
    with blaming(recipe.name):
        return visited(init, params, recipe.name, recipe)


def _update(recipe: Update, updates: Tree, state: Any, params: Tree, extra: Any) -> Any:
    built = recipe.build() if is_compiling() else recipe.eager_body
    update = built.update.as_stage if isinstance(built, Recorded) else built[1]
    with blaming(recipe.name):
        refuse_sparse_rows(update, updates)
        return update(updates, state, params, **_accepted(update, extra))


def _step(recipe: Update, gradients: Tree, state: Any, params: Tree, extra: Any) -> Any:
    updates, state = recipe.as_stage(gradients, state, params, **extra)
    if not (all_numeric(updates) and all_numeric(state)):
        return updates, state
    return deliver(updates, state, params, gradients), state


_compiled_init = compiled(_init)
_compiled_update = compiled(_update)
_compiled_step = compiled(_step)
