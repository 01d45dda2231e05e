import jax
import jax.numpy as jnp

import gradxform as gx
from gradxform.base.numerics import is_inexact
from gradxform.testing import Subject
from gradxform.transforms import clipping, constraining, functions, monitoring, periodic
from gradxform.wrappers import conditional, inject


def is_even(step):
    return step % 2 == 0


def halve(update, param=None):
    return jax.tree.map(lambda x: x / 2 if is_inexact(x) else x, update)


def peak(tree):
    leaves = [jnp.abs(x).max(initial=0) for x in jax.tree.leaves(tree) if is_inexact(x)]
    return jnp.stack(leaves).max() if leaves else 0.0


SUBJECTS = {
    "clip": Subject(clipping.clip(0.5)),
    "adaptive_grad_clip": Subject(clipping.adaptive_grad_clip(0.5)),
    "keep_params_nonnegative": Subject(constraining.keep_params_nonnegative(), takes_complex=False),
    "apply_every": Subject(periodic.apply_every(2)),
    "stateless": Subject(functions.stateless(halve)),
    "stateless_with_tree_map": Subject(functions.stateless_with_tree_map(halve)),
    "with_extra_args_support": Subject(functions.with_extra_args_support(gx.sgd(0.1))),
    "snapshot": Subject(monitoring.snapshot("peak", peak)),
    # It returns a measurement, not updates, so it is only ever used inside `monitor`.
    "measure_with_ema": Subject(
        monitoring.monitor({"peak": peak, "average": monitoring.measure_with_ema(peak, 0.9)})
    ),
    "conditionally_mask": Subject(conditional.conditionally_mask(gx.sgd(0.1, 0.9), is_even)),
    "conditionally_transform": Subject(conditional.conditionally_transform(gx.trace(0.9), is_even)),
    "inject_hyperparams": Subject(
        inject.inject_hyperparams(gx.adamw)(gx.linear_schedule(0.1, 0.01, 10), b2=0.9999)
    ),
}
