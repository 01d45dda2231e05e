import gradxform as gx
from gradxform.testing import Subject

WARMUP = gx.warmup_cosine_decay_schedule(0.001, 0.01, 2, 10)

SUBJECTS = {
    "chain": Subject(gx.chain(gx.clip_by_global_norm(1.0), gx.adamw(WARMUP, nesterov=True))),
    "add_decayed_weights": Subject(gx.add_decayed_weights(WARMUP)),
    "masked": Subject(gx.masked(gx.scale_by_adam(), True)),
    "scale_by_learning_rate": Subject(gx.scale_by_learning_rate(0.1)),
    "rmsprop": Subject(gx.rmsprop(0.01, initial_scale="first", momentum=0.9)),
}
