"""One rule on one leaf: widen, compute, and store the results as they came in."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradxform.base import numerics
from gradxform.base.checks import Refusal
from gradxform.base.numerics import cast, is_inexact
from gradxform.base.shards import require_whole, split_like, varying_axes
from gradxform.base.trees import require_params, require_shape, shape_of, structure_of
from gradxform.base.types import Array, Mask, Tree
from gradxform.jaxpr import is_elementwise, with_results_replaced
from gradxform.storage.slots import Slot, is_rounded, is_stored_array, load, store
from gradxform.storage.sparse import SparseRows, dense_only, is_sparse


@dataclasses.dataclass
class Pass:
    """A rule, with its state and scalars at one step. `walk` replaces `values` with the new.

    If the scalars depend on the whole tree, `measure(updates, params)` gives them. A rule
    without slots may have a `mask` of the leaves that it applies to.
    """

    rule: Callable[..., Any]
    slots: dict[str, Slot] = dataclasses.field(default_factory=dict)
    values: dict[str, Tree] = dataclasses.field(default_factory=dict)
    scalars: Any = None
    count: Array | None = None
    name: str = ""
    measure: Callable[[Tree, Tree], Any] | None = None
    mask: Mask = None

    @functools.cached_property
    def keywords(self) -> set[str]:
        """Which of `param` and `scalars` the rule takes."""
        return inspect.signature(self.rule).parameters.keys() & {"param", "scalars"}

    def is_elementwise(self, shapes: Any, dtype: Any, mirrored: bool = False) -> bool:
        """Whether the rule gives the same result on any selection of a leaf's elements."""
        if not (mirrored or all(slot.mirrors_param for slot in self.slots.values())):
            return False
        if any(jnp.ndim(scalar) for scalar in jax.tree.leaves(self.scalars)):
            return False

        def probe(x: Array) -> Any:
            old = [x.real if slot.squares else x for slot in self.slots.values()]
            return self._compute(x, x, old)

        return is_elementwise(probe, [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes])

    def run(
        self, g: Any, p: Any, held: list[Any], known: list[Any], stream: Any, gate: Any
    ) -> tuple[Any, list[Any]]:
        """The update and the new slots. Where `gate` is false, the slots keep their values.

        `known` holds the new value of any slot that has been worked out already, else `None`.
        """
        arrays, structure = (
            jax.tree.leaves(held, is_stored_array),
            structure_of(held, is_stored_array),
        )
        if not all(is_stored_array(array) or is_inexact(array) for array in arrays):
            return g, held
        self._require_fitting(g, p, held)
        view = self._view(g, p, held)
        if isinstance(view, _Rows):
            g, p = view.rows.values, None if p is None else view.take(p)
        known = [
            new
            for new, old in zip(known, held, strict=True)
            for _ in jax.tree.leaves(old, is_stored_array)
        ]
        before = [view.take(array) for array in arrays]

        def keep(k: int, value: Array) -> Array:
            if k == 0:
                return value
            if known[k - 1] is not None:
                arrays[k - 1] = known[k - 1]
                return cast(load(known[k - 1]), value.dtype)
            new = store(value, before[k - 1], stream + (k << 20), self.count, view.ids)
            if gate is not None:
                new = jax.tree.map(functools.partial(jnp.where, gate), new, before[k - 1])
            arrays[k - 1] = view.put(arrays[k - 1], new)
            return cast(load(view.take(arrays[k - 1])), value.dtype)

        inputs = (g, p, structure.unflatten(map(load, before)))
        if arrays and (gate is not None or type(view) is _Rows or any(map(is_rounded, arrays))):
            # The update must read the slots as stored, or XLA keeps a second copy of them.
            update = with_results_replaced(self._compute, inputs, keep)[0]
        else:
            update, *new = jax.tree.leaves(self._compute(*inputs))
            arrays = list(map(store, new, arrays))
        if arrays and type(view) is _Whole:
            # State may be split more finely than its parameter.
            update, arrays = jax.tree.map(split_like, (update, arrays), (g, before))
        return view.holding(update), structure.unflatten(arrays)

    def _require_fitting(self, g: Any, p: Any, held: list[Any]) -> None:
        """Refuse a gradient that does not go with this state and this parameter."""
        for (key, slot), value in zip(self.slots.items(), held, strict=True):
            if callable(slot.start):
                like = jax.ShapeDtypeStruct(shape_of(g), numerics.working_dtype(g))
                fitting, found = jax.tree.map(shape_of, (jax.eval_shape(slot.start, like), value))
                if found != fitting:
                    raise Refusal(
                        f"the shape is {like.shape}, so `state.{key}` should have shape {fitting}, "
                        f"not {found}. Use the state that `init` made for these parameters."
                    )
            else:
                require_shape(g, value.codes if is_stored_array(value) else value, f"`state.{key}`")
        if jnp.iscomplexobj(g) and p is not None and not jnp.iscomplexobj(p):
            raise Refusal("the gradient is complex, but its parameter is real. Pass its real part.")

    def _view(self, g: Any, p: Any, held: list[Any]) -> "_Whole":
        """The part of the leaf to work on. Only an elementwise rule may see rows or a shard."""
        if is_sparse(g):
            rows = g.summed()
            mirrored = all(getattr(value, "shape", None) == g.shape for value in held)
            if not self.is_elementwise([g.shape, rows.values.shape], rows.dtype, mirrored):
                raise dense_only()
            return _Rows(rows)
        if varying_axes(g, p):
            mirrored = all(shape_of(getattr(value, "codes", value)) == g.shape for value in held)
            # A longer leaf shows whether the rule reads the shape.
            shapes = [g.shape, tuple(2 * size + 1 for size in g.shape)]
            if not self.is_elementwise(shapes, numerics.working_dtype(g), mirrored):
                require_whole(g, p)
        return _Whole()

    def _compute(self, g: Any, p: Any, old: list[Any]) -> list[Any]:
        dtype = numerics.working_dtype(g, p, *jax.tree.leaves(old))

        def at_precision(x: Any) -> Any:
            if not (isinstance(x, jax.Array) and is_inexact(x)):
                return x
            return cast(x, dtype if jnp.iscomplexobj(x) else numerics.real_dtype(dtype))

        keywords = {"scalars": self.scalars} if "scalars" in self.keywords else {}
        if "param" in self.keywords:
            keywords["param"] = cast(require_params(p), dtype)
        old, keywords = jax.tree.map(at_precision, (old, keywords))
        g = cast(g, dtype)
        if self.slots:
            g, old = _capped(g, old, any(slot.squares for slot in self.slots.values()))
        result = self.rule(g, *old, **keywords)
        update, *new = result if self.slots else (result,)
        got, expected = jax.tree.map(jnp.shape, ([update, *new], [g, *old]))
        if got != expected:
            raise Refusal(
                f"the update and state came out with shapes {got}, not {expected}. Check that the "
                "state is this model's, and use `jax.vmap` to sweep a hyperparameter."
            )
        return [cast(update, dtype), *new]


def _capped(g: Array, old: list[Any], is_squared: bool) -> tuple[Array, list[Any]]:
    """Cap the gradient so that no finite one overflows the state. An infinite one still shows."""
    limit = numerics.square_limit(g)
    capped = numerics.bounded(g, limit if is_squared else limit**2)
    # Infinity shows as NaN. It enters through a slot, whose kernel reads the gradient anyway.
    infinity = 0 * g.real + 0 * g.imag if jnp.iscomplexobj(g) else 0 * g
    for k, value in enumerate(old):
        if getattr(value, "shape", None) == g.shape:
            return capped, [*old[:k], value + infinity, *old[k + 1 :]]
    return g, old  # State that is all thinner comes from reductions, which the rule must cap.


class _Whole:
    """The part of a leaf that a rule works on: all of it."""

    ids: Array | None = None

    def take(self, held: Any) -> Any:
        return held

    def put(self, held: Any, part: Any) -> Any:
        return part

    def holding(self, update: Array) -> Any:
        return update


class _Rows(_Whole):
    """The rows that a sparse gradient lists."""

    def __init__(self, rows: SparseRows) -> None:
        self.rows, self.ids = rows, rows.ids

    def take(self, held: Any) -> Any:
        if is_stored_array(held) and len(held.scales) != len(held.codes):
            raise Refusal("int8 blocks span this table's rows. Use bfloat16 state for SparseRows.")
        return jax.tree.map(self.rows.take, held)

    def put(self, held: Any, part: Any) -> Any:
        return jax.tree.map(self.rows.put, held, part)

    def holding(self, update: Array) -> Any:
        return self.rows.holding(update)
