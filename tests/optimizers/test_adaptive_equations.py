"""The catalogue's optimizers against their papers, step by step in float64."""

import functools

import jax
import numpy as np
import pytest
from numpy.linalg import norm

import gradxform as gx
from tests.support import assert_close, assert_follows, problem, trajectory

LR, B1, B2 = 0.01, 0.9, 0.999


def moving(reference):
    """Add each update to the parameter, for methods that read it."""

    def steps(p, grads):
        for update in reference(p, grads):
            p += update
            yield update

    return steps


def moments(grads, b1=B1, b2=B2):
    m = v = 0
    for t, g in enumerate(grads, 1):
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2
        yield t, g, m, v


def adam_steps(grads, eps):
    for t, _, m, v in moments(grads):
        yield m / (1 - B1**t) / (np.sqrt(v / (1 - B2**t)) + eps)


def rms(x):
    return np.sqrt(np.mean(x**2))


def nadamw(p, grads, decay=0.1):
    for t, g, m, v in moments(grads):
        mean = B1 * m / (1 - B1 ** (t + 1)) + (1 - B1) * g / (1 - B1**t)
        yield -LR * (mean / (np.sqrt(v / (1 - B2**t)) + 1e-8) + decay * p)


def adabelief(p, grads):
    s = 0
    for t, g, m, _ in moments(grads):
        s = B2 * s + (1 - B2) * (g - m) ** 2 + 1e-3
        yield -LR * m / (1 - B1**t) / (np.sqrt(s / (1 - B2**t)) + 0.1)


def adamaxw(p, grads, decay=0.1):
    u = 0
    for t, g, m, _ in moments(grads):
        u = np.maximum(B2 * u, abs(g))
        yield -LR * (m / (1 - B1**t) / u + decay * p)


def amsgrad(p, grads):
    peak = 0
    for _, _, m, v in moments(grads, b2=0.7):
        peak = np.maximum(peak, v)
        yield -LR * m / np.sqrt(peak)


def radam(p, grads, b2=B2):
    top = 2 / (1 - b2) - 1
    for t, _, m, v in moments(grads, b2=b2):
        rho, step = top - 2 * t * b2**t / -np.expm1(t * np.log(b2)), -LR * m / (1 - B1**t)
        if rho > 5:
            r = np.sqrt((rho - 4) * (rho - 2) * top / ((top - 4) * (top - 2) * rho))
            step *= r / (np.sqrt(v / (1 - b2**t)) + 1e-8)
        yield step


def yogi(p, grads):
    v = 1e-6
    for t, g, m, _ in moments(grads):
        v = v - 0.1 * np.sign(v - g**2) * g**2
        yield -LR * m / (1 - B1**t) / (np.sqrt(v / (1 - 0.9**t)) + 1e-3)


def adan(p, grads, b1=0.98, b2=0.92, b3=0.99):
    v = n = 0
    changes = np.diff(grads, axis=0, prepend=grads[:1])
    for (t, g, m, _), d in zip(moments(grads, b1), changes, strict=True):
        v, n = b2 * v + (1 - b2) * d, b3 * n + (1 - b3) * (g + b2 * d) ** 2
        mean = m / (1 - b1**t) + b2 * v / (1 - b2**t)
        yield -LR * (mean / (np.sqrt(n / (1 - b3**t) + 1e-8) + 1e-8) + 0.1 * p)


def adafactor(p, grads):
    r = c = v = 0
    for t, g in enumerate(grads, 1):
        b, power = 1 - t**-0.8, g**2 + 1e-30
        if g.ndim == 2:
            r, c = b * r + (1 - b) * power.sum(1), b * c + (1 - b) * power.sum(0)
        v = np.outer(r, c) / r.sum() if g.ndim == 2 else b * v + (1 - b) * power
        u = g / np.sqrt(v)
        yield -LR * max(1e-3, rms(p)) * u / max(1, rms(u))


def sm3(p, grads):
    sums, m = [np.zeros(n) for n in p.shape], 0
    for g in grads:
        new, total = [np.zeros(n) for n in p.shape], np.zeros(p.shape)
        for index in np.ndindex(p.shape):
            total[index] = min(s[i] for s, i in zip(sums, index, strict=True)) + g[index] ** 2
            for s, i in zip(new, index, strict=True):
                s[i] = max(s[i], total[index])
        sums, m = new, 0.9 * m + 0.1 * g / np.sqrt(total + 1e-8)
        yield -LR * m


def lion(p, grads, b2=0.99):
    m = 0
    for g in grads:
        yield -LR * (np.sign(B1 * m + (1 - B1) * g) + 1e-3 * p)
        m = b2 * m + (1 - b2) * g


def rprop(p, grads):
    size, last = LR, 0
    for g in grads:
        size = np.clip(
            size * np.choose(np.sign(g * last).astype(int) + 1, [0.5, 1, 1.2]), 2e-3, 0.02
        )
        last = np.where(g * last < 0, 0, g)
        yield -size * np.sign(last)


def novograd(p, grads):
    m, v = 0, norm(grads[0]) ** 2
    for g in grads:
        v = 0.25 * v + 0.75 * norm(g) ** 2
        m = B1 * m + g / (np.sqrt(v) + 1e-6) + 0.1 * p
        yield -LR * m


def lamb(p, grads):
    for step in adam_steps(grads, 1e-6):
        u = step + 0.1 * p
        yield -LR * norm(p) / norm(u) * u


def lars(p, grads):
    v = 0
    for g in grads:
        v = 0.9 * v + 0.1 * norm(p) / norm(g + 0.1 * p) * (g + 0.1 * p)
        yield -v


def fromage(p, grads, rate):
    for g in grads:
        yield (p - rate * norm(p) / norm(g) * g) / np.sqrt(1 + rate**2) - p


def optimistic(steps):
    steps = np.array(list(steps))
    return -LR * (2 * steps - np.concatenate([steps[:1], steps[:-1]]))


def dog(p, grads):
    origin, reach, total = p.copy(), 0.01 * (1 + norm(p)), 1e-8
    for g in grads:
        reach, total = max(reach, norm(p - origin)), total + norm(g) ** 2
        yield -reach * g / np.sqrt(total)


def case(tx, reference, **options):
    return pytest.param(tx, moving(functools.partial(reference, **options)), id=repr(tx))


BY_NORM = gx.chain(gx.scale_by_param_block_norm(1.0), gx.scale(-LR))
EQUATIONS = [
    case(gx.nadam(LR), nadamw, decay=0),
    case(gx.nadamw(LR, weight_decay=0.1), nadamw),
    case(gx.adabelief(LR, eps=0.1, eps_root=1e-3), adabelief),
    case(gx.adamax(LR, eps=0), adamaxw, decay=0),
    case(gx.adamaxw(LR, weight_decay=0.1), adamaxw),
    case(gx.amsgrad(LR, b2=0.7, bias_correction_mu=False, bias_correction_nu=False), amsgrad),
    *(case(gx.radam(LR, b2=b2), radam, b2=b2) for b2 in (0.5, 0.9, 0.999, 0.999999)),
    case(gx.yogi(LR, b2=0.9), yogi),
    case(gx.adan(LR, weight_decay=0.1), adan),
    case(gx.adafactor(LR, 2), adafactor),
    case(gx.sm3(LR), sm3),
    *(case(gx.lion(LR, b2=b2), lion, b2=b2) for b2 in (0.99, 0.0)),
    case(gx.sign_sgd(LR), lambda p, grads: -LR * np.sign(grads)),
    case(gx.signum(LR), lambda p, grads: (-LR * np.sign(m) for _, _, m, _ in moments(grads))),
    case(gx.rprop(LR, min_step_size=2e-3, max_step_size=0.02), rprop),
    case(gx.novograd(LR, weight_decay=0.1), novograd),
    case(gx.lamb(LR, weight_decay=0.1), lamb),
    case(gx.lars(1.0, 0.1, trust_coefficient=0.1), lars),
    *(case(gx.fromage(rate), fromage, rate=rate) for rate in (0.3, 3e-4)),
    case(gx.optimistic_gradient_descent(LR), lambda p, grads: optimistic(grads)),
    case(gx.optimistic_adam(LR, nesterov=False), lambda p, g: optimistic(adam_steps(g, 1e-8))),
    case(gx.scale_by_distance_over_gradients(0.01, global_scale=-1.0), dog),
    case(gx.ema(B1), lambda p, grads: (m / (1 - B1**t) for t, _, m, _ in moments(grads))),
    case(BY_NORM, lambda p, grads: (-LR * max(norm(p), 1.0) * g for g in grads)),
]


@pytest.mark.parametrize(("tx", "reference"), EQUATIONS)
def test_follows_its_equations(tx, reference):
    assert_follows(tx, reference)


def test_polyak_follows_its_equation():
    params, grads = problem(30)
    tx = gx.polyak_sgd(0.5, gx.inverse_time_schedule(0.1), f_min=1.0, eps=0.1)
    got, _ = trajectory(tx, params, grads, lambda p, g: {"value": 4.0})
    power = sum((g.astype(float) ** 2).reshape(30, -1).sum(1) for g in grads.values())
    rates = 0.1 / np.arange(1, 31) * np.minimum(3 / (power + 0.1), 0.5)
    assert_close(got, jax.tree.map(lambda g: -(g.T * rates).T, grads))


def test_noise_has_the_annealed_variance():
    zeros = np.zeros((4, 20_000), "f4")
    noise, _ = trajectory(gx.noisy_sgd(1.0, 4.0, 1.0, key=1), zeros[0], zeros)
    np.testing.assert_allclose(np.cov(noise), np.diag(4 / np.arange(1, 5)), atol=0.1)
