"""Transformations as plain data, for configuration files and experiment logs."""

import difflib
import inspect
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import gradxform
from gradxform.base.checks import Refusal, blaming, require
from gradxform.core.recipe import FACTORIES, signature_of
from gradxform.wrappers.injectable import Call

# What YAML 1.1 leaves a string, though it is meant as a number.
_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")
# The exports that may be called but are not decorated, and those that may be passed as arguments.
_BUILDERS = ("MultiSteps", "MatrixAxes", "MatrixParts", "GaLoreDimensionNumbers", "sgdr_schedule")
_FUNCTIONS = ("skip_not_finite", "matrix_routes")

# The values that JSON lacks, each made from the entry `"value"`.
_VALUES: dict[str, Any] = {
    "tuple": tuple,
    "dict": dict,
    "float": float,
    "str": str,
    "dtype": lambda name: getattr(jnp, jnp.dtype(name).name),
    "array": lambda pair: np.array(*pair),
    "key": lambda pair: jax.random.wrap_key_data(jnp.uint32(pair[0]), impl=pair[1]),
    "P": lambda names: jax.P(*names),
    "function": lambda name: getattr(gradxform, _known(name, _FUNCTIONS, "function")),
}


def to_config(tx: Any) -> Any:
    """A transformation, a schedule or a `select` as JSON data, with the defaults filled in.

        {"type": "chain", "args": [{"type": "clip", "max_delta": 1.0}, {"type": "sgd", ...}]}

    A factory of your own is named with its module. A plain function among the arguments, or
    another library's object, is refused.
    """
    with blaming("to_config"):
        return _encoded(tx)


def from_config(config: Any) -> Any:
    """What `to_config` was given. Arguments that have defaults may be left out.

    It calls only factories decorated with `@transformation` or `@schedule`, and imports and
    evaluates nothing: import the module of your own first. A string such as `"3e-4"`, which YAML
    does not take for a number, is one here.
    """
    with blaming("from_config"):
        is_call = isinstance(config, Mapping) and "type" in config
        require(is_call, f'expected a mapping such as {{"type": "adamw"}}, but got {config!r}.')
        return _decoded(config)


def _registered() -> dict[str, Any]:
    """All that a configuration may call, by name."""
    exports = {name: getattr(gradxform, name) for name in gradxform.__all__}
    ours = {k: x for k, x in exports.items() if hasattr(x, "recipe_kind") or k in _BUILDERS}
    return ours | {name: x for name, x in FACTORIES.items() if x not in ours.values()}


def _name_of(factory: Any) -> str:
    names = [name for name, known in _registered().items() if known is factory]
    require(bool(names), f"{factory!r} is not decorated with `@transformation`, or was redefined.")
    return factory.__name__ if factory.__name__ in names else names[0]


def _known(name: Any, names: Iterable[str], what: str) -> str:
    names = list(names)
    if name not in names:
        nearest = difflib.get_close_matches(str(name), names, 1, 0)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise Refusal(f"there is no {what} {name!r}.{hint}")
    return name


def _call(name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    config = {"type": name}
    for key, value in arguments.items():
        with blaming(name):
            require(key != "type", "an argument may not be called `type`.")
            with blaming(key):
                config[key] = _encoded(value)
    return config


def _encoded_recipe(tx: Any) -> dict[str, Any]:
    factory, arguments = tx.recipe.blueprint.factory, tx.recipe.arguments
    if isinstance(call := next(iter(arguments.get("calls", ())), None), Call):
        config = _call("inject_hyperparams", dict(call.options))
        return config | {
            "inner": _call(_name_of(call.factory), _spread(call.factory, call.arguments))
        }
    is_class = factory.__name__ == "MultiSteps"
    return _call("MultiSteps" if is_class else _name_of(factory), _spread(factory, arguments))


def _spread(factory: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments, with a list for `*args`, and `**kwargs` among the others."""
    parameters, spread = signature_of(factory).parameters, {}
    for name, value in arguments.items():
        kind = parameters[name].kind if name in parameters else None
        if kind is inspect.Parameter.VAR_KEYWORD:
            spread.update(value)
        else:
            spread[name] = list(value) if kind is inspect.Parameter.VAR_POSITIONAL else value
    return spread


def _encoded(value: Any) -> Any:
    def tagged(kind: str, content: Any) -> dict[str, Any]:
        return {"type": kind, "value": content}

    kind = type(value)
    if hasattr(kind, "recipe"):
        return _encoded_recipe(value)
    if value is None or kind in (bool, int):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else tagged("float", str(value))
    if kind is str:
        return tagged("str", value) if _EXPONENT.fullmatch(value) else value
    if kind is dict and "type" not in value and all(type(key) is str for key in value):
        return {key: _encoded(item) for key, item in value.items()}
    if isinstance(value, dict):  # As pairs, since a writer may sort keys or make strings of them.
        return tagged("dict", [list(map(_encoded, pair)) for pair in value.items()])
    if kind in (list, tuple, jax.P):
        items = list(map(_encoded, value))
        return items if kind is list else tagged("tuple" if kind is tuple else "P", items)
    if kind.__name__ in _BUILDERS and kind is getattr(gradxform, kind.__name__):
        return _call(kind.__name__, value._asdict())
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        data = jax.random.key_data(value).tolist()
        return tagged("key", [data, str(jax.random.key_impl(value))])
    if isinstance(value, jax.Array | np.ndarray):
        return tagged("array", [_encoded(value.tolist()), value.dtype.name])
    if isinstance(value, np.dtype | type) and jnp.issubdtype(value, jnp.number):
        return tagged("dtype", np.dtype(value).name)
    if names := [name for name in _FUNCTIONS if value is getattr(gradxform, name)]:
        return tagged("function", names[0])
    raise Refusal(
        f"{value!r:.80} is not plain data. Write a mask as `select(pattern)`, and decorate a "
        "factory of your own with `@transformation` or `@schedule`."
    )


def _decoded(config: Any) -> Any:
    if isinstance(config, str):
        return float(config) if _EXPONENT.fullmatch(config) else config
    if isinstance(config, list | tuple):
        return type(config)(map(_decoded, config))
    if not isinstance(config, Mapping):
        return config
    if "type" not in config:
        return {key: _decoded(item) for key, item in config.items()}
    factories = _registered()
    name = _known(config["type"], [*factories, *_VALUES, "inject_hyperparams"], "factory")
    if name in _VALUES:
        require(set(config) == {"type", "value"}, f"a {name} has one entry beside it, 'value'.")
        return _VALUES[name](config["value"] if name == "str" else _decoded(config["value"]))
    if name != "inject_hyperparams":
        return _built(factories[name], name, config)

    def inject(inner: Any, static_args: Any = (), hyperparam_dtype: Any = None) -> Any:
        own = _known(config["inner"].get("type"), factories, "factory")
        factory = gradxform.inject_hyperparams(factories[own], static_args, hyperparam_dtype)
        return _built(factory, own, config["inner"])

    # The inner factory is called with its arguments as they are given, schedules and all.
    is_given = isinstance(config.get("inner"), Mapping)
    require(is_given, "inject_hyperparams needs `inner`, the configuration of an optimizer.")
    return _built(inject, name, {**config, "inner": None})


def _built(factory: Any, name: str, config: Mapping[str, Any]) -> Any:
    parameters, args, kwargs = inspect.signature(factory).parameters, [], {}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    with blaming(name):
        for key in (key for key in config if key != "type"):
            kwargs[key if takes_any else _known(key, parameters, "argument")] = _decoded(
                config[key]
            )
        is_starred = any(each.kind is each.VAR_POSITIONAL for each in parameters.values())
        for key, each in parameters.items():
            if each.kind is each.VAR_POSITIONAL:
                args += kwargs.pop(key, ())
            elif each.kind is not each.VAR_KEYWORD:
                require(key in kwargs or each.default is not each.empty, f"needs `{key}`.")
                if is_starred and each.kind is not each.KEYWORD_ONLY:
                    args.append(kwargs.pop(key, each.default))
        return factory(*args, **kwargs)
