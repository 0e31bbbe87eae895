"""The model families that our decoder runs. Each is one module here, whose classes are found by their type."""

import pkgutil
from importlib import import_module
from typing import TypeVar

from dflash2.errors import UnsupportedError
from dflash2.models.family import Family
from dflash2.models.gguf.layout import GgufLayout
from dflash2.util.fields import Fields

_T = TypeVar("_T")
_MODULES = [import_module(module.name) for module in pkgutil.iter_modules(__path__, f"{__name__}.")]


def _subclasses(base: type[_T]) -> list[type[_T]]:
    classes = (each for module in _MODULES for each in vars(module).values() if isinstance(each, type))
    return [each for each in classes if issubclass(each, base) and each is not base]


FAMILIES = {family.model_type: family for family in _subclasses(Family)}
GGUF_LAYOUTS = {layout.architecture: layout for layout in _subclasses(GgufLayout)}


def find_family(model_type: str) -> type[Family] | None:
    """A language model that was saved without its vision tower has the suffix `_text`."""
    family = FAMILIES.get(model_type.removesuffix("_text"))
    return family if family and (family.multimodal or not model_type.endswith("_text")) else None


def family_of(config: Fields) -> Family:
    if not (family := find_family(model_type := config.get("model_type", str))):
        config.fail("model_type", f"is {model_type!r}, and not one of {', '.join(FAMILIES)}", UnsupportedError)
    return family(config)
