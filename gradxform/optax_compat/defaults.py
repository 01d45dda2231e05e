"""The factories whose defaults or arguments differ in Optax."""

from typing import Any

import gradxform as gx
from gradxform.base.checks import Count, Decay, NonNegative, Positive, Rate, require
from gradxform.base.types import AnyTransformation, GradientTransformation, Mask, Tree
from gradxform.core.pair import stage, transformation
from gradxform.core.traits import Stage


@transformation
def scale_by_rss(
    initial_accumulator_value: NonNegative = 0.1, eps: NonNegative = 1e-7
) -> GradientTransformation:
    """`gradxform.accumulate_squares`, starting at 0.1 and with `eps` under the root."""
    return gx.accumulate_squares(initial_accumulator_value, eps, eps_in_sqrt=True)


@transformation
def adagrad(
    learning_rate: Rate, initial_accumulator_value: NonNegative = 0.1, eps: NonNegative = 1e-7
) -> GradientTransformation:
    """`gradxform.adagrad`, starting at 0.1 and with `eps` under the root."""
    return gx.adagrad(learning_rate, initial_accumulator_value, eps, eps_in_sqrt=True)


@transformation
def scale_by_rms(
    decay: Decay = 0.9,
    eps: NonNegative = 1e-8,
    initial_scale: NonNegative = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
) -> GradientTransformation:
    """`gradxform.scale_by_rms`, with `eps` under the root."""
    return gx.scale_by_rms(decay, eps, initial_scale, eps_in_sqrt, bias_correction)


@transformation
def scale_by_stddev(
    decay: Decay = 0.9,
    eps: NonNegative = 1e-8,
    initial_scale: NonNegative = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
) -> GradientTransformation:
    """`gradxform.scale_by_stddev`, with `eps` under the root."""
    return gx.scale_by_stddev(decay, eps, initial_scale, eps_in_sqrt, bias_correction)


@transformation
def rmsprop(
    learning_rate: Rate,
    decay: Decay = 0.9,
    eps: NonNegative = 1e-8,
    initial_scale: NonNegative = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: Decay | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
) -> GradientTransformation:
    """`gradxform.rmsprop`, with `eps` under the root."""
    options = (initial_scale, eps_in_sqrt, centered, momentum, nesterov, bias_correction)
    return gx.rmsprop(learning_rate, decay, eps, *options)


def _key(key: Any, seed: int | None) -> Any:
    require(key is None or seed is None, "`seed` is an older name for `key`: pass only one.")
    return seed if key is None else key


@transformation
def add_noise(
    eta: NonNegative, gamma: NonNegative, key: Any = None, *, seed: int | None = None
) -> GradientTransformation:
    """`gradxform.add_noise`, with `seed` as another name for `key`."""
    return gx.add_noise(eta, gamma, _key(key, seed))


@transformation
def noisy_sgd(
    learning_rate: Rate,
    eta: NonNegative = 0.01,
    gamma: NonNegative = 0.55,
    key: Any = None,
    *,
    seed: int | None = None,
) -> GradientTransformation:
    """`gradxform.noisy_sgd`, with `seed` as another name for `key`."""
    return gx.noisy_sgd(learning_rate, eta, gamma, _key(key, seed))


@transformation
def differentially_private_aggregate(
    l2_norm_clip: NonNegative,
    noise_multiplier: NonNegative,
    key: Any = None,
    *,
    seed: int | None = None,
) -> GradientTransformation:
    """`gradxform.differentially_private_aggregate`, with `seed` as another name for `key`."""
    return gx.differentially_private_aggregate(l2_norm_clip, noise_multiplier, _key(key, seed))


@transformation
def dpsgd(
    learning_rate: Rate,
    l2_norm_clip: NonNegative,
    noise_multiplier: NonNegative,
    key: Any = None,
    momentum: Decay | None = None,
    nesterov: bool = False,
    *,
    seed: int | None = None,
) -> GradientTransformation:
    """`gradxform.dpsgd`, with `seed` as another name for `key`."""
    key = _key(key, seed)
    return gx.dpsgd(learning_rate, l2_norm_clip, noise_multiplier, key, momentum, nesterov)


@transformation
def scale_by_cocob(alpha: Positive = 100.0, eps: NonNegative = 1e-8) -> GradientTransformation:
    """`gradxform.scale_by_cocob`, but for gradients rather than their negatives."""
    negate, bet = stage(gx.scale(-1.0)), stage(gx.scale_by_cocob(alpha, eps))

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        return bet.update(negate.update(updates, gx.EmptyState(), params)[0], state, params)

    return Stage(bet.init, update, yields="step")


@transformation
def scale_by_galore(
    rank: Count = 128,
    update_proj_gap: Count = 200,
    scale: NonNegative = 1.0,
    base_optimizer: AnyTransformation | None = None,
    weight_dimension_numbers: Any = None,
) -> GradientTransformation:
    """`gradxform.scale_by_galore`, projecting each matrix's longer side."""
    options = (rank, update_proj_gap, scale, base_optimizer, weight_dimension_numbers)
    return gx.scale_by_galore(*options, side="longer")


@transformation
def galore(
    learning_rate: Rate,
    rank: Count = 128,
    update_proj_gap: Count = 200,
    scale: NonNegative = 1.0,
    base_optimizer: AnyTransformation | None = None,
    weight_decay: Rate = 0.0,
    mask: Mask = None,
    weight_dimension_numbers: Any = None,
) -> GradientTransformation:
    """`gradxform.galore`, projecting each matrix's longer side."""
    options = (rank, update_proj_gap, scale, base_optimizer, weight_decay, mask)
    return gx.galore(learning_rate, *options, weight_dimension_numbers, side="longer")
