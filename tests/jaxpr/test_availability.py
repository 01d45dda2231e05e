"""Rewrites can be turned off, and turn themselves off on a JAX that they do not know."""

import pathlib
import re
import subprocess
import sys

import jax
import pytest

import gradxform as gx
from gradxform.jaxpr import can_read, may_rewrite, without_rewrites

PACKAGE = pathlib.Path(gx.__file__).parent

WITHOUT_UNSTABLE_NAMES = """
import jax, jax.extend.core, jax.numpy as jnp, numpy as np, pytest

for name in "Literal", "jaxprs_in_params", "get_opaque_trace_state":
    delattr(jax.extend.core, name)
del jax.core.eval_jaxpr

import gradxform as gx
from gradxform.jaxpr import can_read, may_rewrite

assert not can_read() and not may_rewrite()
params = np.ones((256, 128), "f4")
adamw = gx.adamw(0.1, weight_decay=0.0)
for tx in adamw, gx.apply_if_finite(gx.chain(gx.clip_by_global_norm(1.0), adamw), 1):
    step = jax.jit(lambda p: gx.apply_updates(p, tx.update(p, tx.init(p), p)[0]))
    np.testing.assert_allclose(step(params), 0.9, 1e-4)
with pytest.raises(ValueError, match="sparse_value_and_grad: .* cannot read those of JAX"):
    gx.sparse_value_and_grad(lambda table: table[0].sum(), True)(params)
"""


def test_adamw_needs_none_of_the_unstable_names():
    subprocess.run([sys.executable, "-c", WITHOUT_UNSTABLE_NAMES], check=True, cwd=PACKAGE.parent)


def test_only_one_file_uses_them():
    unstable = re.compile(r"jax\.(extend|_src|interpreters)|eval_jaxpr|primitive\.bind")
    users = [path.name for path in PACKAGE.rglob("*.py") if unstable.search(path.read_text("utf8"))]
    assert users == ["unstable.py"]


def test_a_later_jax_is_read_but_not_rewritten(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 13, 0))
    assert can_read()
    assert not may_rewrite()


def test_the_switch_reaches_a_function_that_is_already_traced():
    if not may_rewrite():
        pytest.skip("Rewrites are off on this JAX.")
    tx, params = gx.schedule_free_adamw(), jax.ShapeDtypeStruct((256, 128), "f4")
    update = jax.jit(lambda p: tx.update(p, tx.init(p), p))
    assert "barrier" in str(update.trace(params).jaxpr)
    with without_rewrites():
        assert "barrier" not in str(update.trace(params).jaxpr)
