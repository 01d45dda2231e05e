import gradxform as gx
from gradxform.testing import Subject

ADAM = gx.adam(0.01)
WEIGHTS = "kernel|empty"  # One leaf in each of the contract's trees.

SUBJECTS = {
    "groups": Subject(gx.groups({WEIGHTS: ADAM}, default=gx.sgd(0.1))),
    "scale_by_path": Subject(gx.scale_by_path({WEIGHTS: 0.5})),
    "stacked": Subject(
        gx.stacked(gx.chain(gx.novograd(0.01), gx.clip_by_block_rms(1e-3)), WEIGHTS)
    ),
}
