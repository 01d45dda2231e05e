"""Research optimizers against their papers, step by step in float64.

A reference sees all leaves as one vector `p`, and yields each update. The loss is a noisy bowl,
since these methods react to where their own steps have led.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.linalg import norm

import gradxform as gx
from tests.support import assert_close, assert_follows, problem

B1, B2, DECAY, STEPS = 0.9, 0.999, 0.1, 25
RATE = gx.linear_schedule(1.0, 0.5, STEPS)
RNG = np.random.default_rng(0)
START, CURVATURE = RNG.normal(size=7).astype("f4"), RNG.uniform(0.5, 2, 7).astype("f4")
CENTRES = RNG.normal(2, 0.5, (STEPS, 7)).astype("f4")


def rate(t):
    return 1 - 0.5 * (t - 1) / STEPS


def loss(p, centre):
    return (CURVATURE * (p - centre) ** 2).sum() / 2


def gradient(p, centre):
    return CURVATURE * (p - centre)


def batches(p):
    for t, centre in enumerate(CENTRES, 1):
        yield t, gradient(p, centre), loss(p, centre)


def run(tx):
    def split(x):
        return {"a": x[:3], "b": x[3:].reshape(2, 2)}

    def joined(tree):
        return jnp.concatenate([tree["a"], tree["b"].ravel()])

    def step(carry, centre):
        params, state = carry
        extra = {
            "value": loss(joined(params), centre),
            "obj_fn": lambda x: loss(joined(x), centre),
            "grad_fn": lambda x, index: split(gradient(joined(x), centre) + index),
        }
        updates, state = tx.update(split(gradient(joined(params), centre)), state, params, **extra)
        return (gx.apply_updates(params, updates), state), joined(updates)

    return jax.jit(lambda p: jax.lax.scan(step, (p, tx.init(p)), CENTRES))(split(START))


def corrected(t):
    return rate(t) * np.sqrt(1 - B2**t) / (1 - B1**t)


def prodigy(p, safeguard=False):
    m = v = r = s = 0
    d, b3 = 0.01, np.sqrt(B2)
    for t, g, _ in batches(p):
        m, v = B1 * m + (1 - B1) * d * g, B2 * v + (1 - B2) * (d * g) ** 2
        r = b3 * r + (1 - b3) * corrected(t) * d**2 * g @ (START - p)
        s = b3 * s + (1 - b3) * (1 if safeguard else corrected(t)) * d**2 * g
        yield -corrected(t) * d * (m / (np.sqrt(v) + d * 1e-3) + DECAY * p)
        d = max(d, r / norm(s, 1))


def dadapt(p):
    m, v, s = np.zeros((3, 7))
    r, d, b3 = 0, 0.01, np.sqrt(B2)
    for t, g, _ in batches(p):
        a = d * corrected(t)
        r = b3 * r + (1 - b3) * a * g @ (s / (np.sqrt(v) + 1e-8))
        m, v = B1 * m + (1 - B1) * a * g, B2 * v + (1 - B2) * g**2
        s = b3 * s + (1 - b3) * a * g
        d = max(d, r / ((1 - b3) * norm(s, 1)))
        yield -m / (np.sqrt(v) + 1e-8) - a * DECAY * p


def dog(p):
    reach, total = 0.01 * (1 + norm(p)), 0
    for _, g, _ in batches(p):
        reach, total = max(reach, norm(p - START)), total + g @ g
        yield -reach / np.sqrt(total + 1e-8) * g


def dowg(p):
    reach, v = 0.1, 0
    for _, g, _ in batches(p):
        reach = max(reach, norm(p - START))
        v += reach**2 * g @ g
        yield -(reach**2) / np.sqrt(v) * g


def cocob(p):
    peak = gross = reward = net = 0
    for _, g, _ in batches(p):
        peak, gross, net = np.maximum(peak, abs(g)), gross + abs(g), net - g
        reward = np.maximum(reward - (p - START) * g, 0)
        yield START + net / (peak * np.maximum(gross + peak, 10 * peak)) * (peak + reward) - p


def mechanic(p):
    betas, s, (r, m, v) = np.array([0.9, 0.99]), np.full(2, 0.01), np.zeros((3, 2))
    travel = np.zeros(7)  # Stored, where the library recovers it from the parameters.
    for _, g, _ in batches(p):
        h = -travel @ (g + 0.01 * s.sum() * norm(g) * p / norm(p))
        r = betas * r + s * np.clip(h, -m, m)
        m, v = np.maximum(betas * m, abs(h) + 1e-8), betas**2 * v + h**2
        s, travel = (0.01 * m / 2 + np.maximum(r, 0)) / (np.sqrt(v) + 1e-8), travel - g
        yield START + s.sum() * travel - p


def momo(p, is_adam=False, adapts=False):
    m = v = level = gamma = 0
    bound = -1.0
    for t, g, value in batches(p):
        b = B1 if is_adam or t > 1 else 0
        m, level = b * m + (1 - b) * g, b * level + (1 - b) * value
        gamma, v = b * gamma + (1 - b) * g @ p, B2 * v + (1 - B2) * g**2
        rho, metric = (1 - B1**t, np.sqrt(v / (1 - B2**t)) + 1e-8) if is_adam else (1, 1)
        c, power = 1 + rate(t) * DECAY, m @ (m / metric)
        cap = c * (level - gamma) + m @ p
        if adapts and cap < c * rho * bound:
            bound = max(cap / (2 * c * rho), -1)
        tau = min(rate(t) / rho, max(cap - c * rho * bound, 0) / power)
        if adapts:
            bound = max((level - gamma + m @ p - tau * power / 2) / rho, -1)
        yield (p - tau * m / metric) / c - p


def ademamix(p):
    fast = slow = v = 0
    for t, g, _ in batches(p):
        fast, slow = B1 * fast + (1 - B1) * g, 0.99 * slow + 0.01 * g
        v = B2 * v + (1 - B2) * g**2
        mean = fast / (1 - B1**t) + rate(t) * slow
        yield -0.1 * (mean / (np.sqrt(v / (1 - B2**t) + 0.2) + 0.1) + DECAY * p)


def simplified_ademamix(p):
    m = v = 0
    for t, g, _ in batches(p):
        m, v = 0.99 * m + g, 0.95 * v + 0.05 * g**2
        yield -0.01 * (m + rate(t) * g) / (np.sqrt(v / (1 - 0.95**t)) + 1e-8)


def adopt(p):
    m = np.zeros(7)
    for t, g, _ in batches(p):
        if t == 1:
            v = g**2
        else:
            limit = (t - 1) ** 0.25
            m = B1 * m + (1 - B1) * np.clip(g / np.maximum(np.sqrt(v), 1e-6), -limit, limit)
            v = 0.9999 * v + 0.0001 * g**2
        yield -0.1 * m


def acprop(p):
    m = s = 0
    for t, g, _ in batches(p):
        yield -0.1 * (g if t == 1 else g / np.sqrt(s / (1 - B2 ** (t - 1))))
        m = B1 * m + (1 - B1) * g
        s = B2 * s + (1 - B2) * (g - m) ** 2


def madgrad(p):
    s = v = 0
    for t, g, _ in batches(p):
        g, weight = g + DECAY * p, rate(t) * np.sqrt(t)
        s, v = s + weight * g, v + weight * g**2
        yield 0.1 * (START - s / (np.cbrt(v) + 0.01) - p)


def sophia(p):
    m = h = 0
    for t, g, _ in batches(p):
        m = 0.965 * m + 0.035 * g
        if t % 3 == 1:
            h = 0.99 * h + 0.01 * CURVATURE  # Random signs are exact for a diagonal Hessian.
        yield -0.1 * (np.clip(m / np.maximum(10 * h, 1e-8), -1, 1) + DECAY * p)


def sam(p):
    for t, g, _ in batches(p):
        if t % 2:
            start = p.copy()
            yield 0.5 * g / norm(g)
        else:
            yield start - 0.1 * (g + DECAY * start) - p


def opaque_sam(p):
    for centre in CENTRES:
        point, g = p, gradient(p, centre)
        for index in range(2):
            point = point + 0.5 * g / norm(g)
            g = gradient(point, centre) + index
        yield -0.1 * (g + DECAY * p)


def mars(p):
    m, v, last = 0, 0, None
    for t, g, _ in batches(p):
        c, last = g if last is None else g + 0.025 * 0.95 / 0.05 * (g - last), g
        c = c / max(norm(c), 1)
        m, v = 0.95 * m + 0.05 * c, 0.99 * v + 0.01 * c**2
        yield -0.1 * (m / (1 - 0.95**t) / (np.sqrt(v / (1 - 0.99**t)) + 1e-8) + DECAY * p)


def adam_moments(grads):
    m = v = 0
    for t, g in enumerate(grads, 1):
        m, v = B1 * m + (1 - B1) * g, B2 * v + (1 - B2) * g**2
        yield g, m / (1 - B1**t), np.sqrt(v / (1 - B2**t))


def adam_atan2(p):
    for _, mean, spread in adam_moments(g for _, g, _ in batches(p)):
        yield -0.1 * 1.5 * np.arctan2(mean, 2 * spread)


def cautious_decay(p):
    for _, mean, spread in adam_moments(g for _, g, _ in batches(p)):
        yield -0.1 * (mean / spread + DECAY * (mean * p >= 0) * p)


PRODIGY = {"eps": 1e-3, "estim_lr0": 0.01, "weight_decay": DECAY}
MOMO = {"lower_bound": -1.0, "weight_decay": DECAY}
SAM = gx.chain(gx.add_decayed_weights(DECAY), gx.sgd(0.1)), gx.chain(gx.normalize(), gx.sgd(0.5))

CASES = {
    "prodigy": (gx.prodigy(RATE, **PRODIGY), prodigy),
    "safeguard": (gx.prodigy(RATE, safeguard_warmup=True, **PRODIGY), lambda p: prodigy(p, True)),
    "dadapt": (gx.dadapt_adamw(RATE, estim_lr0=0.01, weight_decay=DECAY), dadapt),
    "dog": (gx.dog(init_step=("heuristic", 0.01)), dog),
    "dowg": (gx.dowg(init_estim_sq_dist=0.01, eps=0.0), dowg),
    "cocob": (gx.cocob(alpha=10.0), cocob),
    "mechanic": (gx.mechanize(gx.sgd(1.0), s_init=0.01, num_betas=2), mechanic),
    "momo": (gx.momo(RATE, **MOMO), momo),
    "momo_adam": (
        gx.momo_adam(RATE, adapt_lower_bound=True, **MOMO),
        lambda p: momo(p, True, True),
    ),
    "ademamix": (gx.ademamix(0.1, B1, B2, 0.99, RATE, 0.1, 0.2, weight_decay=DECAY), ademamix),
    "simplified_ademamix": (gx.simplified_ademamix(0.01, alpha=RATE), simplified_ademamix),
    "adopt": (gx.adopt(0.1), adopt),
    "acprop": (gx.acprop(0.1), acprop),
    "madgrad": (gx.madgrad(RATE, weight_decay=DECAY, eps=0.01), madgrad),
    "sophia": (gx.sophia(0.1, weight_decay=DECAY, gamma=10.0, update_interval=3), sophia),
    "sam": (gx.sam(*SAM), sam),
    "opaque sam": (gx.sam(*SAM, 3, opaque_mode=True), opaque_sam),
    "mars": (gx.mars(0.1, weight_decay=DECAY), mars),
    "adam_atan2": (gx.adam_atan2(0.1, a=1.5, b=2.0), adam_atan2),
    "cautious decay": (
        gx.chain(gx.scale_by_adam(), gx.add_cautious_weight_decay(DECAY), gx.scale(-0.1)),
        cautious_decay,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_follows_its_paper(name):
    tx, reference = CASES[name]
    p, want = START.astype(float), []
    for update in reference(p):
        want.append(update)
        p += update
    assert_close(run(tx)[1], np.array(want), 2e-4)


@pytest.mark.parametrize(
    "tx",
    [
        gx.cautious(gx.adam(0.1)),
        gx.chain(gx.cautious(gx.scale_by_adam(), is_direction=True), gx.scale(-0.1)),
    ],
)
def test_cautious(tx):
    def reference(p, grads):
        for g, mean, spread in adam_moments(grads):
            keep = mean * g > 0
            yield -0.1 * mean / spread * keep / max(keep.mean(), 1e-3)

    assert_follows(tx, reference)


def test_galore():
    def reference(p, grads):
        if p.ndim == 1:
            yield from (-mean / spread for _, mean, spread in adam_moments(grads))
            return
        is_wide = p.shape[0] <= p.shape[1]
        factors = [np.linalg.svd(grads[t - t % 4]) for t in range(len(grads))]
        bases = [u[:, :2] if is_wide else vh[:2].T for u, _, vh in factors]
        # A singular vector's sign is the platform's choice, and the moments outlive a refresh.
        for t, basis in enumerate(bases):
            u, _, vh = jnp.linalg.svd(grads[t - t % 4].astype("f4"), full_matrices=False)
            basis *= np.sign((basis * np.asarray(u[:, :2] if is_wide else vh[:2].T)).sum(0))
        lows = (b.T @ (g if is_wide else g.T) for b, g in zip(bases, grads, strict=True))
        for basis, (_, mean, spread) in zip(bases, adam_moments(lows), strict=True):
            step = -0.25 * basis @ (mean / spread)
            yield step if is_wide else step.T

    shapes = {"bias": (3,), "tall": (5, 3), "wide": (3, 6)}
    assert_follows(gx.galore(1.0, 2, 4, 0.25), reference, 10, shapes, 2e-4)


def test_private_aggregate_clips_each_example_and_adds_noise_of_the_stated_size():
    params, grads = problem(8, {"a": (100, 50), "b": (3,)})
    sizes = np.sqrt((grads["a"] ** 2.0).sum((1, 2)) + (grads["b"] ** 2.0).sum(1))
    want = {key: (g.T * np.minimum(1, 70 / sizes)).T.mean(0) for key, g in grads.items()}
    assert sizes.min() < 70 < sizes.max()
    quiet, noisy = (gx.differentially_private_aggregate(70.0, level, 3) for level in (0.0, 2.0))
    assert_close(quiet.update(grads, quiet.init(params))[0], want)
    first, state = noisy.update(grads, noisy.init(params))
    draws = [np.ravel(u["a"] - want["a"]) for u in (first, noisy.update(grads, state)[0])]
    np.testing.assert_allclose(np.cov(draws) / (70 * 2 / 8) ** 2, np.eye(2), atol=0.06)
