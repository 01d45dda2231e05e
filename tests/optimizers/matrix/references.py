"""Each matrix method from its equations, in float64, as a generator of one matrix's updates."""

import jax
import numpy as np


def through_svd(x, rows=((3.4445, -4.775, 2.0315),) * 5):
    """The iteration, on the singular values alone."""
    u, s, vh = np.linalg.svd(x.astype(np.result_type(x, float)), full_matrices=False)
    s = s / (np.linalg.norm(s) + 1e-8)
    for a, b, c in rows:
        s = a * s + b * s**3 + c * s**5
    return (u * s) @ vh


def muon64(p, grads):
    m = 0
    for t, g in enumerate(grads, 1):
        m = 0.95 * m + 0.05 * g
        o = through_svd(0.95 * m / (1 - 0.95 ** (t + 1)) + 0.05 * g / (1 - 0.95**t))
        update = -0.1 * (0.2 * max(p.shape) ** 0.5 * o + 0.1 * p)
        p += update
        yield update


def normuon64(p, grads):
    m = v = 0
    for g in grads:
        m = 0.95 * m + 0.05 * g
        o = through_svd(m)
        v = 0.9 * v + 0.1 * np.mean(o * o, 0)
        n = o / (np.sqrt(v) + 1e-8)
        yield -0.2 * 0.1 * p.size**0.5 * n / np.linalg.norm(n)


def whitened_muon64(p, grads):
    """With a symmetric root, which must give the same steps as a Cholesky factor."""
    m = v = gram = 0
    root = np.eye(len(p))
    for t, g in enumerate(grads, 1):
        m, gram = 0.95 * m + 0.05 * g, 0.9 * gram + 0.1 * g @ g.T
        if t % 4 == 0:
            values, vectors = np.linalg.eigh(gram)
            root = (
                vectors * (values * values.sum() / (values @ values) + 0.05) ** -0.5
            ) @ vectors.T
        o = root @ through_svd(root @ (0.95 * m / (1 - 0.95 ** (t + 1)) + 0.05 * g / (1 - 0.95**t)))
        v = 0.9 * v + 0.1 * np.mean(o * o, 0)
        n = o / (np.sqrt(v) + 1e-8)
        yield -0.2 * 0.1 * p.size**0.5 * n / np.linalg.norm(n)


def soap64(p, grads, sides=(0, 1)):
    m = v = 0
    grams, bases = [0, 0], [np.eye(size) for size in p.shape]
    for t, g in enumerate(grads, 1):
        ql, qr = bases
        m, v = 0.9 * m + 0.1 * g, 0.95 * v + 0.05 * (ql.T @ g @ qr) ** 2
        n = ql.T @ m @ qr / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.95**t)) + 1e-8)
        yield -0.1 * ql @ n @ qr.T
        grams = [0.95 * grams[0] + 0.05 * g @ g.T, 0.95 * grams[1] + 0.05 * g.T @ g]
        for k in sides if t % 4 == 0 else ():
            if t == 4:
                bases[k] = np.linalg.eigh(grams[k])[1]
                v = v @ bases[k] ** 2 if k else bases[k].T ** 2 @ v
            else:
                order = np.argsort(-np.diag(bases[k].T @ grams[k] @ bases[k]))
                bases[k], v = np.linalg.qr(grams[k] @ bases[k][:, order])[0], v.take(order, k)


def in_kl_bases64(p, grads, b2, sides=(0, 1)):
    """Each step's bases, and in them the gradient, and its two moments with their corrections."""
    m = v = 0
    grams, values, bases = [0, 0], [np.zeros(n) for n in p.shape], [np.eye(n) for n in p.shape]
    for t, g in enumerate(grads, 1):
        ql, qr = bases
        h = ql.T @ g @ qr
        m, v = 0.9 * m + 0.1 * g, b2 * v + (1 - b2) * h**2
        yield ql, qr, h, ql.T @ m @ qr / (1 - 0.9**t), v / (1 - b2**t)
        left, right = (np.diag(1 / (0.02 + (x / x.mean() if t > 1 else x + 1))) for x in values)
        seen = [h @ right @ h.T, h.T @ left @ h]
        for k in (0, 1):
            grams[k] = b2 * grams[k] + (1 - b2) * bases[k] @ seen[k] @ bases[k].T
            values[k] = b2 * values[k] + (1 - b2) * np.diag(seen[k])
        for k in sides if t % 4 == 0 else ():
            if t == 4:
                bases[k] = np.linalg.eigh(grams[k])[1]
                moved = bases[k].T ** 2
            else:
                moved = np.eye(p.shape[k])[np.argsort(-np.diag(bases[k].T @ grams[k] @ bases[k]))]
                bases[k] = np.linalg.qr(grams[k] @ bases[k] @ moved.T)[0]
            v, values[k] = v @ moved.T if k else moved @ v, moved @ values[k]


def kl_soap64(p, grads, sides=(0, 1)):
    for ql, qr, _, m, v in in_kl_bases64(p, grads, 0.95, sides):
        yield -0.1 * ql @ (m / (np.sqrt(v) + 1e-8)) @ qr.T


def soap_muon64(p, grads, sides=(0, 1)):
    for ql, qr, g, m, v in in_kl_bases64(p, grads, 0.95, sides):
        o = through_svd((0.7 * m + 0.3 * g) / np.sqrt(v / v.mean() + 0.02))
        d = ql @ (o / np.sqrt(v / v.mean() + 2)) @ qr.T
        update = -0.1 * (0.2 * d / np.sqrt(np.mean(d**2)) + 0.1 * p)
        p += update
        yield update


def kron64(p, grads, longest=100):
    def descended(q, a, b):
        total, difference = a @ a.T + b @ b.T, a @ a.T - b @ b.T
        if len(q) > longest:
            return q - 0.9 * np.diag(np.diag(difference)) @ q / total.diagonal().max()
        v = total @ total[:, np.argmax(np.sum(total**2, 0))]
        return q - 0.9 * np.triu(difference) @ q * np.linalg.norm(v) / np.linalg.norm(total @ v)

    m, (ql, qr) = 0, map(np.eye, p.shape)
    for t, g in enumerate(grads, 1):
        m = 0.9 * m + 0.1 * g
        n = m / np.sqrt(np.mean(m**2))
        if t < 100 or t % 2 == 0:
            v = np.asarray(jax.random.normal(jax.random.fold_in(jax.random.key(0), t), p.shape))
            a, b = ql @ (n + 1e-3 * v) @ qr.T, np.linalg.inv(ql).T @ v @ np.linalg.inv(qr)
            ql, qr = descended(ql, a, b), descended(qr, a.T, b.T)
        white = ql.T @ ql @ n @ qr.T @ qr
        yield -0.1 * 0.2 * white * min(1, 1.1 / np.sqrt(np.mean(white**2)))


def whitened64(p, grads):
    def root(gram):
        values, vectors = np.linalg.eigh(gram)
        return (vectors * np.maximum(values, 1e-6 * values.max()) ** -0.25) @ vectors.T

    m = left = right = 0
    roots = [np.eye(size) for size in p.shape]
    for t, g in enumerate(grads, 1):
        m = 0.9 * m + 0.1 * g
        left, right = 0.95 * left + 0.05 * g @ g.T, 0.95 * right + 0.05 * g.T @ g
        if t % 4 == 0:
            roots = [root(gram / (1 - 0.95**t)) for gram in (left, right)]
        yield roots[0] @ m @ roots[1] / (1 - 0.9**t)


def shampoo64(p, grads):
    """In blocks of at most four rows."""

    def block(p, grads):
        for t, (d, adam) in enumerate(zip(whitened64(p, grads), soap64(p, grads, ()), strict=True)):
            yield adam if t < 3 else -d * np.linalg.norm(adam) / np.linalg.norm(d)

    rows = np.array_split(np.arange(len(p)), -(-len(p) // 4))
    return map(np.concatenate, zip(*(block(p[r], grads[:, r]) for r in rows), strict=True))
