import jax
import numpy as np

import gradxform as gx
from gradxform.base.numerics import is_inexact, square
from gradxform.core.reductions import global_sum
from gradxform.testing import Subject
from tests.examples.basic import WARMUP

CLIMB = gx.chain(gx.normalize(), gx.sgd(0.05))


def loss(params, grads):
    return {"value": np.float32(2.0)}


def bowl(params):
    leaves = [x for x in jax.tree.leaves(params) if is_inexact(x)]
    return global_sum([square(x) for x in leaves])


def objective(params, grads):
    return {"obj_fn": bowl}


def as_batch(grads):
    return jax.tree.map(lambda g: g[None] if hasattr(g, "shape") else np.float32([g]), grads)


def curved(tx):
    return Subject(tx, objective, takes_complex=False)


SUBJECTS = {
    "cautious": Subject(gx.cautious(gx.adam(0.01))),
    "add_cautious_weight_decay": Subject(gx.add_cautious_weight_decay(WARMUP)),
    "dadapt_adamw": Subject(gx.dadapt_adamw(estim_lr0=0.01)),
    "prodigy": Subject(gx.prodigy(estim_lr0=0.01, weight_decay=0.1)),
    "scale_by_dog": Subject(gx.scale_by_dog(("learning_rate", 0.1))),
    "momo": Subject(gx.momo(), loss),
    "momo_adam": Subject(gx.momo_adam(weight_decay=0.1, adapt_lower_bound=True), loss),
    "mechanize": Subject(gx.mechanize(gx.adam(1.0), s_init=0.01)),
    "sam": Subject(gx.sam(gx.adam(0.01), CLIMB)),
    "sam opaque": Subject(
        gx.sam(gx.adam(0.01), CLIMB, opaque_mode=True),
        lambda params, grads: {"grad_fn": lambda point, index: grads},
    ),
    "sophia": curved(gx.sophia(0.01, update_interval=2)),
    "scale_by_sophia": curved(gx.scale_by_sophia(gamma=10.0)),
    "hutchinson_estimator_diag_hessian": curved(gx.hutchinson_estimator_diag_hessian(1)),
    "galore": Subject(gx.galore(0.01, 2, 3)),
    "differentially_private_aggregate": Subject(
        gx.differentially_private_aggregate(1.0, 0.5, 0), wrap_grads=as_batch
    ),
    "dpsgd": Subject(gx.dpsgd(0.1, 1.0, 0.5, jax.random.key(1), 0.9), wrap_grads=as_batch),
}
