"""Reading the `state_dict` of PyTorch's Adam, AdamW and SGD, without importing PyTorch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from gradxform.base.checks import require
from gradxform.base.trees import shape_of
from gradxform.convert.entries import Model, Path

Name: TypeAlias = str | tuple[str, Callable[[Any], Any]] | None

_FIELDS = {
    "exp_avg": "mu",
    "exp_avg_sq": "nu",
    "max_exp_avg_sq": "nu_max",
    "momentum_buffer": "trace",
}
SCHEDULE = "schedule"


def is_state_dict(state: Any) -> bool:
    """Whether `state` comes from a PyTorch optimizer."""
    return isinstance(state, Mapping) and set(state) == {"state", "param_groups"}


def _array(tensor: Any) -> Any:
    if hasattr(tensor, "detach"):
        tensor = tensor.detach().cpu().to_dense()
        tensor = tensor.float() if tensor.element_size() < 4 else tensor  # NumPy lacks bfloat16.
    return np.asarray(tensor)


def _as_kernel(x: Any) -> Any:
    """From PyTorch's `(outputs, inputs, *window)` to Flax's `(*window, inputs, outputs)`."""
    return x.transpose(*range(2, x.ndim), 1, 0)


def _layouts(arrays: dict[Path, Any], model: Model) -> dict[Path, Callable[[Any], Any]]:
    """How to rearrange each array. Where shapes cannot tell, leaves of the same name must."""
    fitting: dict[Path, list[Any]] = {}
    for path, x in arrays.items():
        shape = shape_of(model.params[path])
        options: list[Any] = [np.asarray, _as_kernel] if x.ndim > 1 else [np.asarray]
        fitting[path] = [f for f in options if f(x).shape == shape]
        require(
            bool(fitting[path]),
            f"`{'/'.join(path)}` has the shape {shape}, but PyTorch's has {x.shape}. Check the "
            "order of `names`, or give it as `(name, function)` to rearrange it.",
        )
    clear = {path: x[0] for path, x in fitting.items() if len(x) == 1 and arrays[path].ndim > 1}
    for path, options in fitting.items():
        if len(options) > 1 and arrays[path].squeeze().ndim > 1:
            fitting[path] = list({f for other, f in clear.items() if other[-1:] == path[-1:]})
            name = "/".join(path)
            require(
                len(fitting[path]) == 1,
                f"`{name}` fits both as it is and transposed. In `names`, give it as "
                f"`({name!r}, np.transpose)` or `({name!r}, np.asarray)`.",
            )
    return {path: options[0] for path, options in fitting.items()}


def _named(state_dict: Any, names: Sequence[Name] | None, model: Model) -> list[tuple[Any, ...]]:
    """For each tensor that has state: its path, any rearrangement, its state and its group."""
    groups = state_dict["param_groups"]
    tensors = [(state_dict["state"].get(k), group) for group in groups for k in group["params"]]
    names = [x for g in groups for x in g.get("param_names", ())] if names is None else list(names)
    require(
        len(names) == len(tensors),
        f"`names` needs a path, such as 'dense/kernel', for each of PyTorch's {len(tensors)} "
        f"parameters, in the order of its `param_groups`, but has {len(names)}.",
    )
    paths = {glue.join(path): path for glue in "./" for path in model.params}
    found: dict[Path, tuple[Any, ...]] = {}
    for given, (state, group) in zip(names, tensors, strict=True):
        name, function = given if isinstance(given, tuple) else (given, None)
        held = {key: x for key, x in (state or {}).items() if x is not None}
        if name is None or not held:
            continue
        require(
            held.keys() <= {"step", *_FIELDS} and not group.get("dampening"),
            "of PyTorch's optimizers, it takes Adam, AdamW, and SGD without dampening.",
        )
        require(name in paths, f"no parameter is called {name!r}. Some are {list(paths)[-3:]}.")
        require(paths[name] not in found, f"`names` has {name!r} twice.")
        found[paths[name]] = paths[name], function, {k: _array(x) for k, x in held.items()}, group
    return list(found.values())


def from_state_dict(state_dict: Any, names: Sequence[Name] | None, model: Model) -> Any:
    """The same state under our fields and paths, with a count for a schedule to go on from."""
    tensors = _named(state_dict, names, model)
    untold = {path: x[min(x)] for path, function, x, _ in tensors if function is None}
    layouts = _layouts(untold, model)
    count = max((int(held.get("step", 0)) for _, _, held, _ in tensors), default=0)
    rule: dict[str, Any] = {"count": np.int32(count)} if count else {}
    for path, function, held, group in tensors:
        for name in held.keys() & _FIELDS.keys():
            value = np.asarray((function or layouts[path])(held[name]))
            if "step" in held:
                # PyTorch counts for each tensor, and keeps AMSGrad's maximum before correction.
                decay = float(group["betas"][name != "exp_avg"])
                ours = 1.0 if name == "max_exp_avg_sq" else 1 - decay**count
                value = value * (ours / (1 - decay ** int(held["step"])))
            node, keys = rule, (_FIELDS[name], *path)
            for key in keys[:-1]:
                node = node.setdefault(key, {})
            node[keys[-1]] = value
    return {"optimizer": rule} | ({SCHEDULE: {"count": rule["count"]}} if count else {})
