"""The table of architectures. Each module here lists its `ADAPTERS`, so a new architecture is one new file."""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from tierserve.errors import ModelError
from tierserve.model.formats.adapter import Adapter, Config
from tierserve.model.spec import Spec


@cache
def adapters() -> tuple[Adapter, ...]:
    modules = (import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__))
    return tuple(adapter for module in modules for adapter in module.ADAPTERS)


def find_adapter(config: Config) -> Adapter:
    """Refuses, by name, a quantized model and an architecture that we do not compute."""
    if quantization := config.get("quantization_config") or config.get("quantization"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        raise ModelError(
            f"These weights are quantized{f' with {str(method).upper()}' if method else ''} ('quantization_config'), "
            "which is not supported: give the original repository that they were made from, "
            "with --dtype int8 or int4."
        )
    classes, kind = config.get("architectures"), config.get("model_type")
    for adapter in adapters():
        if any(classes == [name] for name in adapter.classes) if classes else kind == adapter.name:
            return adapter
    name = ", ".join(map(str, classes)) if isinstance(classes, list) and classes else classes or kind
    known = ", ".join(name for adapter in adapters() for name in adapter.classes)
    raise ModelError(
        f"The architecture {name or 'that config.json leaves unnamed'} is not supported: "
        f"use one of {known}, or a ShellElastic family."
    )


def hub_spec(config: Config) -> Spec:
    return find_adapter(config).spec(config)
