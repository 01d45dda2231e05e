import jax
import numpy as np

from gradxform.optimizers.descent.noise import add_noise
from gradxform.optimizers.layerwise.adafactor import adafactor, scale_by_factored_rms
from gradxform.optimizers.layerwise.trust_ratio import fromage
from gradxform.optimizers.tuning_free.polyak import polyak_sgd, scale_by_polyak
from gradxform.testing import Subject
from gradxform.transforms.layerwise import clip_by_block_rms
from tests.examples.basic import WARMUP


def loss(params, grads):
    return {"value": np.float32(2.0)}


SUBJECTS = {
    "adafactor": Subject(adafactor(0.01, 2, momentum=0.9, weight_decay_rate=0.01)),
    "add_noise": Subject(add_noise(0.01, 0.55, jax.random.key(1))),
    "clip_by_block_rms": Subject(clip_by_block_rms(0.5)),
    "fromage": Subject(fromage(WARMUP)),
    "polyak_sgd": Subject(polyak_sgd(scaling=0.5), loss),
    "scale_by_factored_rms": Subject(scale_by_factored_rms(min_dim_size_to_factor=2)),
    "scale_by_polyak": Subject(scale_by_polyak(eps=0.1, variant="sps+"), loss),
}
