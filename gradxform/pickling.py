"""The paths by which pickles name our classes and factories, so that files are free to move."""

import sys
import types
from typing import Any

from gradxform.optimizers.adaptive.adopt import _fourth_root

# The modules that pickles of state format 1 name, by folder. Such state must always open.
_FORMAT_1 = {
    "core": "applying blocks sparse types",
    "transforms": "noise privacy scaling constraining",
    "wrappers": "cautious mechanic sam schedule_free sharding",
    "optimizers": (
        "acprop adabelief adadelta adafactor adagrad adam adam_atan2 adamax adan ademamix adopt "
        "amsgrad backtracking cocob distance_over_gradients dog galore lbfgs lion madgrad mars "
        "momo novograd optimistic polyak prodigy radam rmsprop rprop sgd sign_sgd sm3 sophia "
        "trust_ratio yogi zoom "
    ),
}


def publish(*modules: types.ModuleType) -> None:
    """Make new pickles name each export by its module here, and let those of format 1 find it."""
    exports: dict[str, Any] = {"_fourth_root": _fourth_root}  # A default argument of `adopt`.
    for module in modules:
        for name in module.__all__:
            value = exports[name] = getattr(module, name)
            is_ours = getattr(value, "__module__", "").startswith("gradxform.")
            if is_ours and getattr(value, "__qualname__", None) == name:
                value.__module__ = module.__name__

    def find(name: str) -> Any:
        if name not in exports:
            raise AttributeError(name)
        return exports[name]

    for folder, files in _FORMAT_1.items():
        for path in (f"gradxform.{folder}.{file}" for file in files.split()):
            vars(sys.modules.setdefault(path, types.ModuleType(path)))["__getattr__"] = find
