"""State that waits in the host's memory between steps."""

from typing import Any

import jax

from gradxform.base.trees import shape_of
from gradxform.base.types import GradientTransformation, Tree
from gradxform.core.pair import stage, transformation


def _moved(state: Any, space: Any) -> Any:
    def moved(x: Any) -> Any:
        return jax.device_put(
            x, space, src=jax.typeof(x).memory_space
        )  # A cotangent goes to `src`.

    # Scalars stay on the device: counts and scales are read before any leaf is.
    return jax.tree.map(lambda x: moved(x) if shape_of(x) else x, state)


@transformation
def offload_state(inner: GradientTransformation) -> GradientTransformation:
    """Keep `inner`'s state in pinned host memory, and bring it to the device only to update it.

    The compiler moves a leaf at a time, or with `train_step(..., in_backward=True)` a layer. The
    state has the structure and the values of `inner`'s own. All of it crosses the link to the host
    twice a step, so `compress_state` saves time here too.
    """
    inner = stage(inner)
    host, device = jax.memory.Space.Host, jax.memory.Space.Device

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        updates, state = inner.update(updates, _moved(state, device), params, **extra)
        return updates, _moved(state, host)

    return inner.wrapped(
        lambda params: _moved(inner.init(params), host),
        update,
        takes_sparse_rows=True,
        takes_gate=True,
    )
