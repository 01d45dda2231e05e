"""The `@transformation` decorator: a factory's call as a value, and the outermost call of it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, Self

import jax
import jax.numpy as jnp

from gradxform.base.checks import Refusal, blaming, with_short_refusals
from gradxform.base.compiling import as_the_caller_does, compiled, evaluating_now, is_compiling
from gradxform.base.settings import using
from gradxform.base.shards import beside
from gradxform.base.trees import all_numeric, numeric_gradients, numeric_part
from gradxform.base.types import GradientTransformation, Tree
from gradxform.base.variables import Variables
from gradxform.core.applying import note_rounded
from gradxform.core.calling import accepted, as_stage, call, call_foreign
from gradxform.core.finishing import finished, half_precision_steps
from gradxform.core.recipe import Recipe, recording
from gradxform.core.roles import LeafRole, Yields, leaf_roles, require_finished
from gradxform.core.traits import Stage
from gradxform.jaxpr import is_differentiated

P = ParamSpec("P")


class _Half(Recipe):
    """What `init` and `update` of a recorded transformation share."""

    @functools.cached_property
    def variables(self) -> Variables:
        """What `init` has seen of NNX's variables. The two halves of a pair share it."""
        return Variables()

    def body(self) -> Stage:
        """Run the factory, and make a stage of what it returns."""
        built = self.build()
        if isinstance(built, Recorded):
            return stage(built)
        if isinstance(built, Stage):
            return built
        return as_stage(built).declaring(yields=_unfinished_in(transformations_in(self.arguments)))

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (Recorded.of(self), type(self).__name__.lower())

    @functools.cached_property
    def lasting_body(self) -> Stage:
        """`body()`, kept between calls, so with no values of the caller's trace in it."""
        with evaluating_now():
            return self.body()


class Init(_Half):
    """The `init` of a recorded transformation."""

    @with_short_refusals
    def __call__(self, params: Tree) -> Any:
        params = jax.tree.map(_on_device, numeric_part(params))
        self.variables.note(params)
        differentiated = any(map(is_differentiated, jax.tree.leaves((self.children, params))))
        with self.variables.shown(), using(differentiated=differentiated), blaming(self.name):
            require_finished(self.lasting_body.traits.yields, params)
            state = self.as_member(params)
        return state if self.is_traceable else beside(params, state)

    def as_member(self, params: Tree) -> Any:
        """The same, for a member of a wrapper."""
        return _compiled_init(self.pinned, params) if self.is_traceable else _init(self, params)

    def __repr__(self) -> str:
        return f"{super().__repr__()}.init"


class Update(_Half):
    """The `update` of a recorded transformation."""

    @with_short_refusals
    def __call__(
        self, updates: Tree, state: Any, params: Tree = None, **extra: Any
    ) -> tuple[Tree, Any]:
        with self.variables.shown(), blaming(self.name):
            updates, params = numeric_gradients(updates, params), numeric_part(params)
            steps = half_precision_steps(self.lasting_body.traits, state, updates, params)
            extra = self._used(extra)
            arguments = updates, state, params, extra, steps.inexact
            if self.is_traceable and all_numeric(extra):
                updates, state = _compiled_step(self.pinned, *arguments)
            else:
                updates, state = as_the_caller_does(_step, self, *arguments)
        if steps.all:
            note_rounded(updates, params, steps.all)
        return updates, state

    def as_member(
        self, updates: Tree, state: Any, params: Tree = None, **extra: Any
    ) -> tuple[Tree, Any]:
        """The same, with the updates left in working precision for a later stage."""
        extra = self._used(extra)
        if self.is_traceable and all_numeric(extra):
            return _compiled_update(self.pinned, updates, state, params, extra)
        return _update(self, updates, state, params, extra)

    def _used(self, extra: dict[str, Any]) -> dict[str, Any]:
        """`extra` without any functions that no stage takes, which would only stop `jit`."""
        if all_numeric(extra):
            return extra
        with blaming(self.name):
            taken = accepted(self.lasting_body, extra)
        return {name: x for name, x in extra.items() if name in taken or all_numeric(x)}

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
        init, update = Init(*parts), Update(*parts)
        update.variables = init.variables
        return tuple.__new__(cls, (init, update))

    @property
    def recipe(self) -> Recipe:
        """The call that made it."""
        return self.update

    def _replace(self, **changes: Any) -> GradientTransformation:  # type: ignore[override]
        return GradientTransformation(*self)._replace(**changes)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.update.as_call(), ()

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


def stage(tx: Any) -> Stage:
    """Any pair, ours or not, made ready to be called from inside a wrapper.

    Its `update` takes any extra arguments, and passes on those that `tx` accepts. It also takes
    `only_if`, a boolean: where that is false, the state stays as it is. `traits` is its record.
    """
    if isinstance(tx, Recorded):
        name, body = tx.update.name, tx.update.body()
        rules = jax.tree.map(
            lambda x: dataclasses.replace(x, name=x.name or name), body.traits.rules
        )
        ready = _ready(tx.init.as_member, tx.update.as_member, body.declaring(rules=rules))
        ready.name, ready.arguments = name, tx.update.arguments
        return ready
    if isinstance(tx, Stage) and tx.name:
        return tx
    body, run = as_stage(tx), call if isinstance(tx, Stage) else call_foreign
    name = getattr(body.update, "__qualname__", type(body.update).__name__).split(".")[0]

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        with blaming(name):
            return run(body, updates, state, params, extra)

    ready = _ready(body.init, update, body)
    ready.name = name
    return ready


def transformations_in(arguments: Any) -> list[Any]:
    """The pairs among a factory's arguments."""

    def is_pair(node: Any) -> bool:
        return hasattr(node, "init") and hasattr(node, "update") and not callable(node)

    return list(filter(is_pair, jax.tree.leaves(arguments, is_pair)))


def _unfinished_in(members: list[Any]) -> Yields:
    """What a wrapper that claims nothing yields: unknown, but for leaves its member refuses."""
    yields = stage(members[0]).traits.yields if len(members) == 1 else None
    if not callable(yields):
        return None

    def roles(params: Tree) -> dict[str, LeafRole]:
        unknown = leaf_roles(None, params)
        # The wrapper may give its member another tree, which the member's masks are made for.
        with contextlib.suppress(Exception):
            return unknown | {k: x for k, x in yields(params).items() if isinstance(x, Refusal)}
        return unknown

    return roles


def _ready(init: Any, update: Any, body: Stage) -> Stage:
    """A pair with the record of `body`, whose `update` sees to sparse rows and the gate itself."""
    claims = {"takes_sparse_rows": True, "takes_gate": True}
    return Stage(init, update, **vars(body.traits) | claims)


def _on_device(leaf: Any) -> Any:
    """An array that state can be made from, for a leaf that may be abstract or in host memory."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        leaf = jnp.zeros(leaf.shape, leaf.dtype, device=leaf.sharding)
    if isinstance(leaf, jax.Array) and jax.typeof(leaf).memory_space == jax.memory.Space.Host:
        return jax.device_put(leaf, jax.memory.Space.Device)
    return leaf


def _init(recipe: _Half, params: Tree) -> Any:
    body = recipe.body()
    with blaming(recipe.name):
        return body.init(params)


def _update(recipe: Update, updates: Tree, state: Any, params: Tree, extra: Any) -> Any:
    body = recipe.body() if is_compiling() else recipe.lasting_body
    with blaming(recipe.name):
        return call(body, updates, state, params, extra)


def _step(recipe: Update, gradients: Tree, state: Any, params: Tree, extra: Any, steps: Any) -> Any:
    updates, state = recipe.as_member(gradients, state, params, **extra)
    if not all_numeric(updates):
        return updates, state
    return finished(updates, numeric_part(state), params, gradients, steps), state


_compiled_init = compiled(_init)
_compiled_update = compiled(_update)
_compiled_step = compiled(_step)
