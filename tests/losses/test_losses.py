import functools
import inspect
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from gradxform import losses

pytestmark = pytest.mark.sampled

inf = np.inf
rng = np.random.default_rng(0)
X, Z, W = rng.normal(size=(3, 2, 4, 3)).astype(np.float32)
P = np.exp(Z) / np.exp(Z).sum(-1, keepdims=True)
IDS = np.array([[0, 2, 1, 1], [2, 0, 0, 1]], np.int32)
HOT, KEEP = np.eye(3, dtype=np.float32)[IDS], (W > 0) | np.eye(3, dtype=bool)[IDS]
CTC = (np.array([[0.0, 0, 0, 0], [0, 0, 0, 1]]), np.array([[1, 1], [2, 0]]), np.eye(2) * [0, 1])

CALLS = [
    ("softmax_cross_entropy", (P,), {}),
    ("softmax_cross_entropy", (P,), {"axis": (0, 2), "where": KEEP}),
    ("softmax_cross_entropy", (P,), {"where": IDS > 0}),
    ("safe_softmax_cross_entropy", (P[0],), {}),
    ("softmax_cross_entropy_with_integer_labels", (IDS,), {"where": KEEP}),
    ("softmax_cross_entropy_with_integer_labels", (IDS,), {"where": IDS > 0}),
    ("softmax_cross_entropy_with_integer_labels", (np.array([5, 0, 3, 1]),), {"axis": (2, 0)}),
    ("poly_loss_cross_entropy", (P,), {"where": KEEP}),
    ("ranking_softmax_loss", (P,), {"where": W > 0.3, "weights": P}),
    ("smooth_labels", (0.1,), {"axis": 1}),
    ("sigmoid_binary_cross_entropy", (P[0, 0],), {}),
    ("sigmoid_focal_loss", (P,), {"alpha": 0.25, "gamma": 0.5}),
    ("squared_error", (Z,), {}),
    ("l2_loss", (), {}),
    ("huber_loss", (Z[:, :1],), {"delta": 0.5}),
    ("log_cosh", (Z,), {}),
    ("kl_divergence", (HOT,), {"where": KEEP}),
    ("kl_divergence_with_log_targets", (Z,), {"axis": 1}),
    ("generalized_kl_divergence", (2 * P,), {"where": KEEP}),
    ("hinge_loss", (np.sign(Z),), {}),
    ("perceptron_loss", (np.sign(Z),), {}),
    ("sparsemax_loss", (Z > 0,), {}),
    ("multiclass_hinge_loss", (IDS,), {}),
    ("multiclass_perceptron_loss", (IDS,), {}),
    ("multiclass_sparsemax_loss", (IDS[0],), {}),
    ("cosine_similarity", (Z[:, None],), {"epsilon": 2.0}),
    ("cosine_distance", (Z,), {"where": KEEP}),
    ("triplet_margin_loss", (Z, W), {"eps": 0.1}),
    ("ntxent", (np.array([0, 1, 0, 0]),), {}),
    ("dice_loss", (HOT,), {"alpha": 0.3, "class_weights": P[0, 0], "ignore_background": True}),
    ("dice_loss", (HOT,), {"axis": (0, 1), "reduction": "none"}),
    ("binary_dice_loss", (HOT,), {}),
    ("multiclass_generalized_dice_loss", (HOT,), {}),
    ("ctc_loss", CTC, {}),
]


def with_gradient(loss):
    def run(x):
        value, pullback = jax.vjp(loss, x)
        return value, pullback(jnp.ones_like(value))[0]

    return run


def evaluate(loss, x, *args, **options):
    return jax.jit(with_gradient(lambda x: loss(x, *args, **options)))(np.asarray(x, np.float32))


def test_names_and_signatures_are_those_of_optax():
    def signature(f):
        return [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()]

    names = {name for name in dir(optax.losses) if name[0] != "_"} - {"convex_kl_divergence"}
    assert set(losses.__all__) == names
    for name in names:
        assert signature(getattr(losses, name)) == signature(getattr(optax.losses, name))


@pytest.mark.parametrize(("name", "args", "options"), CALLS, ids=[call[0] for call in CALLS])
def test_matches_optax_and_survives_extremes(name, args, options):
    def bound(module):
        return lambda x: getattr(module, name)(x, *args, **options)

    x = (X[0] if name in ("ntxent", "multiclass_sparsemax_loss") else X).astype(np.float16)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        ours = jax.jit(with_gradient(bound(losses))).lower(x.astype(np.float32)).compile()
        assert jax.eval_shape(bound(losses), x).dtype == np.float32
    x = x.astype(np.float32)
    for got, want in zip(ours(x), evaluate(bound(optax.losses), x), strict=True):
        assert_allclose(got, want, rtol=2e-4, atol=2e-6, strict=True)
    huge = -1e4 * abs(x) if name == "generalized_kl_divergence" else 1e4 * x
    assert all(np.isfinite(part).all() for part in (*ours(huge), *ours(0 * x)))


def test_half_precision_is_computed_in_float32():
    x = jnp.zeros(70000, jnp.float16)
    loss = jax.jit(losses.softmax_cross_entropy_with_integer_labels)(x, np.uint8(3))
    assert_allclose(loss, np.log(70000), rtol=1e-6)


@pytest.mark.parametrize("one_hot", [False, True])
def test_infinite_logits_and_masked_classes(one_hot):
    x = [[-inf, 0, 0], [0, inf, 0], [np.nan, 1e4, 1e4], [np.nan, inf, 0], [0, -inf, 0]]
    keep, labels = np.ones((5, 3), bool), np.ones(5, int)
    keep[2, 0] = keep[3] = False
    loss = losses.softmax_cross_entropy_with_integer_labels
    if one_hot:
        loss, labels = losses.softmax_cross_entropy, np.eye(3)[labels]
    value, gradient = evaluate(loss, x, labels, where=keep)
    assert_allclose(value, [np.log(2), 0, np.log(2), 0, inf], rtol=1e-6)
    assert_allclose(gradient, [[0, -0.5, 0.5], [0] * 3, [0, -0.5, 0.5], [0] * 3, [0.5, -1, 0.5]])


FOCAL = functools.partial(losses.sigmoid_focal_loss, gamma=0.5)
TRIPLET = functools.partial(losses.triplet_margin_loss, norm_degree=1, eps=0.0)
KL_OF_LOGS, FENCHEL = losses.kl_divergence_with_log_targets, losses.make_fenchel_young_loss


@pytest.mark.parametrize(
    ("loss", "x", "args", "value", "gradient"),
    [
        (
            losses.sigmoid_binary_cross_entropy,
            [inf, -inf, 1e4],
            [[1, 0, 0]],
            [0, 0, 1e4],
            [0, 0, 1],
        ),
        (FOCAL, [inf, -inf, 1e4, inf], [[1, 0, 0, 0]], [0, 0, 1e4, inf], [0, 0, 1, 1]),
        (losses.log_cosh, [1e-4, -1e30], [], [5e-9, 1e30], [1e-4, -1]),
        (losses.huber_loss, [-inf, 1e30, 1], [], [inf, 1e30, 0.5], [-1, 1, 1]),
        (losses.kl_divergence, [-inf, -2], [[0, 1]], 2, [0, -1]),
        (KL_OF_LOGS, [-inf, -2], [[-inf, 0]], 2, [0, -1]),
        (losses.generalized_kl_divergence, [-inf, 0], [[0, 1]], 0, [0, 0]),
        (losses.cosine_similarity, [0, 0], [[1, 2]], 0, [0, 0]),
        (losses.cosine_similarity, [1e30, 0], [[3e-30, 4e-30]], 0.6, [0, 0.8e-30]),
        (losses.multiclass_hinge_loss, [1e9, 1e9, -inf], [0], 1, [-1, 1, 0]),
        (losses.multiclass_sparsemax_loss, [1e9, 1e9, -inf], [0], 0.25, [-0.5, 0.5, 0]),
        (losses.sparsemax_loss, [inf, -inf], [[1, 1]], [0, inf], [0, -1]),
        (TRIPLET, [0, 0], [[3, 4], [-1, 2]], 5, [-2, 0]),
        (losses.ntxent, [[1, 0], [0, 1]], [[0, 1]], 0, 0),
        (losses.ntxent, [[1, 0], [0, 1]], [[0, 0]], 0, 0),
        (functools.partial(losses.binary_dice_loss, smooth=0), [[-inf] * 2], [[[0, 0]]], 0, 0),
        (FENCHEL(lambda x, k: k * x.max()), [1, -inf], [[1, 0], 3.0], 2, [2, 0]),
    ],
)
def test_closed_forms_at_the_edges(loss, x, args, value, gradient):
    got = evaluate(loss, x, *(np.array(a) if isinstance(a, list) else a for a in args))
    assert_allclose(got[0], value, rtol=1e-5)
    assert_allclose(got[1], gradient, rtol=1e-5)


@pytest.mark.parametrize(
    "loss",
    [
        losses.softmax_cross_entropy_with_integer_labels,
        losses.multiclass_hinge_loss,
        losses.multiclass_perceptron_loss,
        losses.multiclass_sparsemax_loss,
    ],
)
def test_a_negative_label_is_padding_and_a_large_one_gives_nan(loss):
    value, gradient = evaluate(loss, X[0], np.array([-1, 3, -100, 2]))
    assert np.isnan(value).tolist() == [False, True, False, False]
    assert value[0] == value[2] == 0
    assert not np.any(gradient[:3]) and np.isfinite(gradient).all()


def test_masks_leave_out_padding_and_smoothing():
    labels = np.array([-100, 1, 1, 1])
    loss = losses.softmax_cross_entropy_with_integer_labels
    assert evaluate(loss, X[0], labels, where=labels >= 0)[0][0] == 0
    keep = np.array([[True, True, False], [False] * 3])
    smoothed = evaluate(losses.smooth_labels, [[1, 0, 0], [0, 0, 0]], 0.2, where=keep)[0]
    assert_allclose(smoothed, [[0.9, 0.1, 0], [0, 0, 0]], rtol=1e-6)


def test_an_absent_class_does_not_take_all_the_dice_weight():
    targets = np.eye(3)[np.array([[0, 0, 1, 1]])]
    got = evaluate(losses.multiclass_generalized_dice_loss, X[:1], targets)[0]
    assert_allclose(got, evaluate(losses.dice_loss, X[:1], targets)[0][0], rtol=1e-5)


@pytest.mark.parametrize("size", [1, 1e6])
def test_ctc_sums_over_every_alignment(size):
    x, labels = size * X[[0, 0, 1, 1]], np.array([[1, 1, 2], [2, 1, 0], [1, 1, 1], [1, 7, 0]])
    pads = np.array([[0, 0, 0], [0, 0, 1], [0, 0, 0], [0, 0, 1]])
    value, gradient = evaluate(losses.ctc_loss, x, np.zeros((4, 4)), labels, pads)
    log_p = x[0] - np.logaddexp.reduce(x[0].astype(float), -1, keepdims=True)
    for row, wanted in enumerate([[1, 1, 2], [2, 1]]):
        paths = [
            log_p[range(4), path].sum()
            for path in itertools.product(range(3), repeat=4)
            if [k for k, _ in itertools.groupby(path) if k] == wanted
        ]
        assert_allclose(value[row], -np.logaddexp.reduce(paths), rtol=1e-5)
    assert value[2] == 1e5 and np.isnan(value[3])
    assert np.isfinite(gradient).all() and not gradient[2:].any()


def test_ctc_forward_probabilities_match_optax():
    got, want = (jax.jit(m.ctc_loss_with_forward_probs)(X, *CTC) for m in (losses, optax.losses))
    for a, b in zip(got, want, strict=True):
        assert_allclose(np.exp(a), np.exp(b), rtol=1e-4, strict=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: losses.huber_loss(X[0, :, :1], X[0, :, 0]), "Squeeze"),
        (lambda: losses.sigmoid_binary_cross_entropy(X[0, :, 0], X[0, :, :1]), "Squeeze"),
        (lambda: losses.multiclass_hinge_loss(X[0], IDS[0, :, None]), "Squeeze"),
        (lambda: losses.l2_loss(X, X[..., :1]), "Squeeze"),
        (lambda: losses.softmax_cross_entropy(X, IDS[..., None]), "one_hot"),
        (lambda: losses.softmax_cross_entropy(X[0, :3], IDS[0, :3]), "integer_labels"),
        (lambda: losses.softmax_cross_entropy_with_integer_labels(X, HOT), "one-hot"),
        (lambda: losses.softmax_cross_entropy_with_integer_labels(X, P[..., 0]), "integer"),
        (lambda: losses.kl_divergence(X[0], P[0], where=KEEP), "enlarge"),
        (lambda: losses.dice_loss(X, IDS), "one_hot"),
        (lambda: losses.dice_loss(X, HOT, apply_softmax=False), "probabilities"),
        (lambda: losses.ctc_loss(X, *CTC, blank_id=3), "blank_id"),
        (lambda: losses.smooth_labels(HOT, 1.5), "alpha"),
        (lambda: losses.huber_loss(X, delta=-1.0), "delta"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
