"""A run begun in PyTorch goes on here as it would have there."""

import numpy as np
import pytest

import gradxform as gx
from tests.support import assert_close

pytestmark = pytest.mark.wide  # Importing PyTorch takes seconds.

SHAPES = {"dense/kernel": (3, 5), "square/kernel": (4, 4), "conv/kernel": (2, 3, 4, 5)}
SHAPES |= {"embed/embedding": (6, 3), "dense/bias": (3,)}
NAMES = list(SHAPES)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def in_flax(tensors):
    tree = {}
    for name, tensor in zip(NAMES, tensors, strict=True):
        x, (layer, leaf) = tensor.detach().numpy().copy(), name.split("/")
        x = x if leaf != "kernel" else x.T if x.ndim == 2 else np.einsum("oihw->hwio", x)
        tree.setdefault(layer, {})[leaf] = x
    return tree


def begun(torch, make):
    torch.manual_seed(0)
    tensors = [torch.randn(shape, requires_grad=True) for shape in SHAPES.values()]
    optimizer = make(torch.optim, [{"params": tensors[:2]}, {"params": tensors[2:]}])
    for _ in range(5):
        for tensor in tensors:
            tensor.grad = torch.randn(tensor.shape)
        optimizer.step()
    return tensors, optimizer


@pytest.mark.parametrize(
    ("make", "tx"),
    [
        (lambda o, p: o.Adam(p, 0.1), gx.adam(0.1)),
        (lambda o, p: o.AdamW(p, 0.1, (0.8, 0.9)), gx.adamw(0.1, 0.8, 0.9, weight_decay=0.01)),
        (lambda o, p: o.SGD(p, 0.1, 0.9), gx.sgd(0.1, 0.9)),
        (lambda o, p: o.SGD(p, 0.1, 0.9, nesterov=True), gx.flatten(gx.sgd(0.1, 0.9, True))),
        (lambda o, p: o.SGD(p, 0.1), gx.sgd(0.1)),
        (lambda o, p: o.Adam(p, 0.1), gx.adam(gx.linear_schedule(0.2, 0.1, 5))),
    ],
)
def test_the_next_steps_are_pytorchs(torch, make, tx, caplog):
    tensors, optimizer = begun(torch, make)
    params = in_flax(tensors)
    state = gx.convert_state(optimizer.state_dict(), tx, params, names=NAMES)
    for _ in range(3):
        for tensor in tensors:
            tensor.grad = torch.randn(tensor.shape)
        optimizer.step()
        updates, state = tx.update(in_flax([x.grad for x in tensors]), state, params)
        params = gx.apply_updates(params, updates)
    assert_close(params, in_flax(tensors))
    assert not caplog.text


def test_a_tensor_that_lags_keeps_its_corrected_moments(torch):
    tensors, optimizer = begun(torch, lambda o, p: o.Adam(p, amsgrad=True))
    tensors[-1].grad = None
    optimizer.step()
    theirs = optimizer.state[tensors[-1]]
    tx = gx.scale_by_amsgrad()
    state = gx.convert_state(optimizer.state_dict(), tx, in_flax(tensors), names=NAMES)
    assert state.count == 6
    assert_close(state.mu["dense"]["bias"] / (1 - 0.9**6), theirs["exp_avg"].numpy() / (1 - 0.9**5))
    assert_close(state.nu_max["dense"]["bias"], theirs["max_exp_avg_sq"].numpy() / (1 - 0.999**5))


def test_names_from_the_state_dict_and_a_square_weight(torch):
    layer = torch.nn.Linear(2, 2).bfloat16()
    optimizer = torch.optim.SGD(layer.named_parameters(), 0.1, 0.9)
    layer(torch.tensor([1.0, 2.0]).bfloat16()).sum().backward()
    optimizer.step()
    saved, tx = optimizer.state_dict(), gx.trace(0.9)
    params = {"weight": np.ones((2, 2), np.float32), "bias": np.ones(2, np.float32)}
    with pytest.raises(ValueError, match="`weight` fits both"):
        gx.convert_state(saved, tx, params)
    state = gx.convert_state(saved, tx, params, names=[("weight", np.transpose), "bias"])
    assert state.trace["weight"].tolist() == [[1, 1], [2, 2]]


@pytest.mark.parametrize(
    ("make", "names", "message"),
    [
        (lambda o, p: o.Adam(p), None, "each of PyTorch's 5"),
        (lambda o, p: o.Adam(p), NAMES[::-1], "order of `names`"),
        (lambda o, p: o.Adam(p), [*NAMES[:4], "bias"], "no parameter is called 'bias'"),
        (lambda o, p: o.Adam(p), [*NAMES[:4], NAMES[0]], "twice"),
        (lambda o, p: o.Adamax(p), NAMES, "takes Adam"),
        (lambda o, p: o.SGD(p, 0.1, 0.9, 0.5), NAMES, "dampening"),
    ],
)
def test_refusals(torch, make, names, message):
    tensors, optimizer = begun(torch, make)
    with pytest.raises(ValueError, match=message):
        gx.convert_state(optimizer.state_dict(), gx.adam(), in_flax(tensors), names=names)
