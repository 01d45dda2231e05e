"""For hosts that insist on Optax's own class."""

from typing import Any

from gradxform.base.types import AnyTransformation
from gradxform.core.pair import Recorded, stage


def to_optax(tx: AnyTransformation) -> Any:
    """`tx` as an `optax.GradientTransformationExtraArgs`, with the same state. It needs Optax.

    NumPyro's `SVI` refuses other classes, and Optax's wrappers pass them no extra arguments.
    """
    import optax

    return optax.GradientTransformationExtraArgs(*(tx if isinstance(tx, Recorded) else stage(tx)))
