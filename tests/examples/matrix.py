import gradxform as gx
from gradxform.optimizers.matrix.grafting import graft
from gradxform.optimizers.matrix.shampoo import scale_by_shampoo, shampoo
from gradxform.optimizers.matrix.soap import scale_by_soap, soap
from gradxform.testing import Subject

DECAY = {"weight_decay": 0.1, "weight_decay_mask": True}  # As their saved states were run.

# The checks take four steps, which should include a refresh.
SUBJECTS = {
    "graft": Subject(graft(gx.adam(0.01), gx.sgd(1.0, 0.9))),
    "scale_by_shampoo": Subject(scale_by_shampoo(refresh_every=3, block_size=4)),
    "scale_by_soap": Subject(scale_by_soap(refresh_every=3, max_dimension=4)),
    "shampoo": Subject(shampoo(0.01, **DECAY, refresh_every=3)),
    "soap": Subject(soap(0.01, **DECAY, refresh_every=3)),
    "scale_by_whitened_muon": Subject(gx.scale_by_whitened_muon(refresh_every=3)),
    "whitened_muon": Subject(gx.whitened_muon(0.01, **DECAY, refresh_every=3)),
    "scale_by_kl_soap": Subject(gx.scale_by_kl_soap(refresh_every=3, max_dimension=4)),
    "kl_soap": Subject(gx.kl_soap(0.01, **DECAY, refresh_every=3)),
    "scale_by_soap_muon": Subject(gx.scale_by_soap_muon(refresh_every=3, max_dimension=4)),
    "soap_muon": Subject(gx.soap_muon(0.01, refresh_every=3)),
    "scale_by_kron": Subject(gx.scale_by_kron(max_dimension=4)),
    "kron": Subject(gx.kron(0.01, **DECAY)),
}
