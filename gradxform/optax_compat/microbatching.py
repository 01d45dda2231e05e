"""What Optax has in `optax.microbatching`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from gradxform import microbatching
from gradxform.base.trees import shape_of
from gradxform.microbatching import (
    AccumulationType,
    Accumulator,
    micro_vmap,
    microbatch,
    reshape_batch_axis,
)
from gradxform.microbatching.functions import by_position, listed

__all__ = [
    "AccumulationType",
    "Accumulator",
    "micro_grad",
    "micro_vmap",
    "microbatch",
    "reshape_batch_axis",
]


@functools.wraps(microbatching.micro_grad, assigned=())
def micro_grad(
    fun: Callable[..., Any],
    has_aux: bool = False,
    argnums: int | Sequence[int] = 0,
    *,
    batch_argnums: int | Sequence[int] = 1,
    keep_batch_dim: bool = True,
    **options: Any,
) -> Callable[..., Any]:
    """`gradxform`'s, except that a keyword-only argument with the batch's length is a batch too."""
    differentiate: Callable[..., Any] = functools.partial(
        microbatching.micro_grad,
        has_aux=has_aux,
        argnums=argnums,
        keep_batch_dim=keep_batch_dim,
        **options,
    )
    plain = differentiate(fun, batch_argnums=batch_argnums)

    def lengths(tree: Any) -> set[tuple[int, ...]]:
        return {shape_of(leaf)[:1] for leaf in jax.tree.leaves(tree)}

    def gradients(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = by_position(fun, args, kwargs)
        positions = [k % len(args) for k in listed(batch_argnums) if k < len(args)]
        batch = lengths([args[k] for k in positions])
        mapped = {name: x for name, x in kwargs.items() if batch and lengths(x) == batch}
        if not mapped:
            return plain(*args, **kwargs)

        def with_keywords(*given: Any) -> Any:
            # Optax gives keywords no batch axis, whatever `keep_batch_dim` says.
            own = jax.tree.map(lambda x: x[0], given[-1]) if keep_batch_dim else given[-1]
            return fun(*given[:-1], **kwargs | own)

        batches = [*positions, len(args)]
        return differentiate(with_keywords, batch_argnums=batches)(*args, mapped)

    return gradients
