import jax

import gradxform as gx
from gradxform.base.numerics import is_inexact, square, widen
from gradxform.core.reductions import global_dot, global_sum
from gradxform.optimizers.curvature.backtracking import scale_by_backtracking_linesearch
from gradxform.optimizers.curvature.lbfgs import lbfgs
from gradxform.optimizers.curvature.zoom import scale_by_zoom_linesearch
from gradxform.optimizers.tuning_free.schedule_free import schedule_free
from gradxform.testing import Subject
from gradxform.transforms.plateau import reduce_on_plateau
from gradxform.wrappers.lookahead import LookaheadParams, lookahead


def bowl(params, grads):
    """A quadratic loss that has the gradient `grads` at `params`."""

    def value_fn(point):
        moves = jax.tree.map(
            lambda x, p: widen(x) - widen(p) if is_inexact(p) else None, point, params
        )
        return global_dot(moves, grads) + global_sum(jax.tree.map(square, moves))

    return {"value": 0.0, "grad": grads, "value_fn": value_fn}


SUBJECTS = {
    "lbfgs": Subject(lbfgs(memory_size=2), bowl),
    "scale_by_zoom_linesearch": Subject(gx.chain(gx.sgd(2.0), scale_by_zoom_linesearch(5)), bowl),
    "scale_by_backtracking_linesearch": Subject(
        gx.chain(gx.sgd(2.0), scale_by_backtracking_linesearch(5, store_grad=True)), bowl
    ),
    "lookahead": Subject(
        lookahead(gx.adam(0.01), 2, 0.5, reset_state=True), wrap_params=LookaheadParams.init_synced
    ),
    "schedule_free": Subject(schedule_free(gx.sgd(0.1), 0.1)),
    "reduce_on_plateau": Subject(reduce_on_plateau(patience=1), lambda p, g: {"value": 1.0}),
}
