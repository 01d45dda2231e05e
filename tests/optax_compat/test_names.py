"""`optax_compat` has every name of Optax, with its signature."""

import inspect

import optax
import pytest

from gradxform import optax_compat as compat
from tests.support import assert_close, assert_matches_optax, problem

MODULES = ["", "contrib", "losses", "microbatching", "projections", "schedules", "transforms"]
MODULES += ["tree", "tree_utils"]
LEFT_OUT = {"assignment", "experimental", "multi_normal", "nnls", "perturbations", "second_order"}
LEFT_OUT |= {"functools", "typing"}  # Imports that leak from `optax.tree_utils`.


def named():
    for path in MODULES:
        ours, theirs = (getattr(library, path) if path else library for library in (compat, optax))
        for name in dir(theirs):
            if not name.startswith("_") and name not in LEFT_OUT:
                yield f"{path}.{name}".lstrip("."), getattr(ours, name, None), getattr(theirs, name)


def test_every_name_exists():
    assert [name for name, ours, _ in named() if ours is None] == []


def test_state_classes_have_the_same_fields():
    for name, ours, theirs in named():
        if hasattr(theirs, "_fields"):
            assert ours._fields == theirs._fields, name


def test_signatures_accept_every_call_that_optaxs_do():
    differences = []
    for name, ours, theirs in named():
        if not (inspect.isfunction(inspect.unwrap(theirs)) or name.endswith("MultiSteps")):
            continue
        mine = list(inspect.signature(ours).parameters.values())
        for place, wanted in enumerate(inspect.signature(theirs).parameters.values()):
            is_keyword = wanted.kind is wanted.KEYWORD_ONLY
            found = [p for p in mine if p.name == wanted.name] if is_keyword else mine[place:]
            is_named = wanted.kind in (wanted.POSITIONAL_OR_KEYWORD, wanted.KEYWORD_ONLY)
            is_plain = isinstance(wanted.default, int | float | str | tuple | None)
            if (
                not found
                or (is_named and found[0].name != wanted.name)
                or (not is_keyword and found[0].kind is wanted.KEYWORD_ONLY)
                or (wanted.default is not wanted.empty and found[0].default is wanted.empty)
                or (
                    is_plain
                    and not hasattr(wanted.default, "init")
                    and found[0].default != wanted.default
                )
            ):
                differences.append(f"{name}({wanted.name})")
    assert differences == ["adadelta(learning_rate)"]


@pytest.mark.parametrize(
    "make",
    [
        lambda o: o.adagrad(0.1),
        lambda o: o.rmsprop(0.1, eps=0.1),
        lambda o: o.scale_by_rms(eps=0.1),
        lambda o: o.scale_by_stddev(eps=0.1),
        lambda o: o.scale_by_rss(),
        lambda o: o.inject_hyperparams(o.rmsprop)(o.linear_schedule(0.1, 0.0, 200), momentum=0.9),
        lambda o: o.multi_transform({"a": o.adagrad(0.1)}, lambda params: "a"),
    ],
)
def test_optaxs_defaults(make):
    assert_matches_optax(make(compat), make(optax))


def test_older_spellings():
    params, _ = problem(1)
    assert_close(compat.tree_utils.tree_l2_norm(params, True), optax.tree.norm(params) ** 2)
    assert_close(compat.tree_utils.tree_l1_norm(params), optax.tree.norm(params, 1))
    assert_close(compat.tree_utils.tree_linf_norm(params), optax.tree.norm(params, "inf"))
    by_seed, by_key = compat.noisy_sgd(0.1, seed=3), compat.noisy_sgd(0.1, key=3)
    assert_close(by_seed.init(params), by_key.init(params))
