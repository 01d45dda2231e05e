"""Any two features, used together, train as their plain float32 twin does."""

import functools
import itertools
import random
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradxform as gx
from tests.support import sampled
from tests.together.harness import HOSTS, PLACEMENTS, START, TARGET, train


class Averages(NamedTuple):
    mean: object
    size: object


@gx.transformation
def users_rule(learning_rate: gx.Positive):
    def rule(g, mean, size):
        mean, size = gx.moving_average(mean, g, 0.8), gx.moving_average(size, jnp.abs(g), 0.95)
        return -learning_rate * mean / (size + 0.1), mean, size

    return gx.lift(
        rule, Averages, yields="step", mean=gx.Slot(), size=gx.Slot(1.0, magnitudes=True)
    )


# Each takes steps of about one unit in bfloat16's last place, or less.
RULES = {
    "adamw": (gx.adamw, 2e-3),
    "momentum": (functools.partial(gx.sgd, momentum=0.9), 3e-4),
    "adagrad": (gx.adagrad, 2e-2),
    "muon": (gx.muon, 4e-3),
    "user": (users_rule, 3e-3),
}
# These share Muon's routes and batches, so a few cases of each stand in for all their pairs.
PRECONDITIONED = {
    "soap_muon": (gx.soap_muon, 4e-3),
    "kl_soap": (gx.kl_soap, 2e-3),
    "kron": (gx.kron, 4e-3),
}


def named(*names):
    def mask(params):
        return jax.tree.map_with_path(lambda at, _: any(x in str(at) for x in names), params)

    return mask


def around(wrapper):
    return lambda make, rate: wrapper(make(rate))


def scaled_loss(tx):
    return gx.chain(gx.scale(64.0), gx.with_loss_scaling(tx, 64.0, factor=1.0))


BY_PATH = gx.scale_by_path({"kernel": 0.5})
WRAPPERS = {
    "none": around(lambda tx: tx),
    "clip": around(lambda tx: gx.chain(gx.clip_by_global_norm(200.0), tx)),
    "MultiSteps": around(lambda tx: gx.MultiSteps(tx, 2)),
    "apply_if_finite": around(lambda tx: gx.apply_if_finite(tx, 3)),
    "loss_scaling": around(scaled_loss),
    "flatten": around(gx.flatten),
    "partition": around(lambda tx: gx.partition({False: tx, True: gx.sgd(3e-3)}, named("bias"))),
    "freeze": around(lambda tx: gx.chain(gx.freeze(named("bias")), tx)),
    "compensate": around(gx.compensate_rounding),
    "inject": lambda make, rate: gx.inject_hyperparams(lambda lr: make(lr))(rate),
    "conditional": around(lambda tx: gx.conditionally_mask(tx, lambda step: step % 3 > 0)),
    "cautious": around(gx.cautious),
    "lookahead": around(lambda tx: gx.lookahead(tx, 5, 0.7)),
    "schedule_free": lambda make, rate: gx.schedule_free(make(rate), rate),
    "sam": around(lambda tx: gx.sam(tx, gx.chain(gx.normalize(), gx.sgd(1.0)))),
    "mechanize": around(lambda tx: gx.mechanize(tx, s_init=0.5)),
    "average_params": around(gx.average_params),
    "skip_spikes": around(gx.skip_spikes),
    "groups": around(lambda tx: gx.chain(gx.groups({"bias": gx.sgd(3e-3)}, tx), BY_PATH)),
    "stacked": around(lambda tx: gx.stacked(tx, "kernel")),
    "complex_parts": around(gx.split_real_and_imaginary),
}
DENSE_ONLY = {
    "conditional",
    "cautious",
    "lookahead",
    "schedule_free",
    "sam",
    "mechanize",
    "complex_parts",
}

FACTORS = {
    "wrapper": list(WRAPPERS),
    "rule": list(RULES),
    "host": list(HOSTS),
    "placement": PLACEMENTS,
    "state": ["float32", "bfloat16", "int8"],
    "dtype": ["float32", "bfloat16"],
    "grads": ["dense", "sparse"],
}


def is_possible(wrapper, rule, host, placement, state, dtype, grads):
    """Some wrappers refuse sparse rows, and a host cannot hold Lookahead's two copies."""
    is_refused = grads == "sparse" and wrapper in DENSE_ONLY
    return not is_refused and (wrapper != "lookahead" or host in ("loop", "restored"))


def pairs_in(case):
    return set(itertools.combinations(enumerate(case), 2))


def covering_cases():
    """Few cases that between them have every possible pair of values, picked greedily."""
    cases = [case for case in itertools.product(*FACTORS.values()) if is_possible(*case)]
    random.Random(0).shuffle(cases)
    missing, chosen = set().union(*map(pairs_in, cases)), []
    while missing:
        (i, a), (j, b) = min(missing)
        options = itertools.islice((c for c in cases if c[i] == a and c[j] == b), 80)
        chosen.append(max(options, key=lambda case: len(pairs_in(case) & missing)))
        missing -= pairs_in(chosen[-1])
    return chosen


def run(tx, wrapper, grads, **options):
    wrap = gx.LookaheadParams.init_synced if wrapper == "lookahead" else lambda params: params
    return train(tx, is_sparse=grads == "sparse", wrap=wrap, **options)


def preconditioned_cases(cases):
    """Some of Muon's cases, dealt out among its kin. Int8 has a test of its own."""
    muons = [case for case in cases if case[1] == "muon" and case[4] != "int8"][:9]
    return [
        (case[0], rule, *case[2:]) for case, rule in zip(muons, itertools.cycle(PRECONDITIONED))
    ]


CASES = covering_cases()


@pytest.mark.parametrize(list(FACTORS), sampled(CASES + preconditioned_cases(CASES), 17))
def test_trains_as_its_twin_does(wrapper, rule, host, placement, state, dtype, grads):
    plain = WRAPPERS[wrapper](*(RULES | PRECONDITIONED)[rule])
    tx = plain if state == "float32" else gx.compress_state(plain, state)
    got = run(tx, wrapper, grads, dtype=dtype, placement=placement, host=host)
    want = run(plain, wrapper, grads)
    is_exact = state == dtype == "float32"
    # Mechanic tunes its factor on the inner steps, so their noise changes how far it goes.
    bias = 0.08 if wrapper == "mechanize" else 0.03
    for key, start in START.items():
        moved, due = (x[key] - start.astype("f4") for x in (got, want))
        if (wrapper, key) == ("freeze", "bias"):
            assert not moved.any()
        else:
            assert np.linalg.norm(moved - due) < (2e-3 if is_exact else 0.15) * np.linalg.norm(due)
            assert np.vdot(moved, due) / np.vdot(due, due) == pytest.approx(1, abs=bias), key
    if grads == "sparse":
        np.testing.assert_array_equal(got["embedding"][:32], START["embedding"][:32].astype("f4"))


@pytest.mark.wide
@pytest.mark.parametrize("rule", PRECONDITIONED)
def test_int8_costs_a_preconditioned_method_little_progress(rule):
    """They enlarge the rounding noise like any other, so their paths part from the twin's."""
    make, rate = PRECONDITIONED[rule]
    start = START["kernel"].astype("f4")
    got, want = (
        np.vdot(train(tx)["kernel"] - start, TARGET["kernel"] - start)
        for tx in (gx.compress_state(make(rate), "int8"), make(rate))
    )
    assert got == pytest.approx(want, rel=0.1)


@pytest.mark.wide
@pytest.mark.parametrize("host", HOSTS)
def test_roles_give_the_groups_that_names_do(host):
    adam, muon, sgd = gx.adam(2e-3), gx.muon(4e-3), gx.sgd(3e-3)
    by_role = gx.partition({"embedding": adam, "matrix": muon, "vector": sgd}, gx.param_roles)
    got = train(by_role, is_sparse=True, placement="auto", host=host)
    want = train(gx.groups({"embedding": adam, "kernel": muon}, sgd), is_sparse=True)
    for key, start in START.items():
        due = want[key] - start.astype("f4")
        assert np.linalg.norm(got[key] - want[key]) < 2e-3 * np.linalg.norm(due)
