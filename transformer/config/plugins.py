"""How a user's own parts come in. No MindSpore."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

from transformer.config import schema  # noqa: F401 (which enters every kind in the registry)
from transformer.config.fields import Section
from transformer.config.registry import register
from transformer.utils.errors import UserError

__all__ = ["Options", "import_plugin", "register"]


class Options(Section):
    """Typed keys of a part, as the fields of a pydantic model. An unknown key is an error."""


def import_plugin(location: str) -> None:
    """Run a Python file, or import a module, so that its parts are registered."""
    try:
        if not location.endswith(".py"):
            importlib.import_module(location)
        elif not any(getattr(one, "__file__", None) == location for one in [*sys.modules.values()]):
            name = f"mindseq_plugin_{Path(location).stem}"
            spec: Any = importlib.util.spec_from_file_location(name, location)
            module = sys.modules[name] = importlib.util.module_from_spec(spec)
            try:
                spec.loader.exec_module(module)
            except BaseException:
                del sys.modules[name]
                raise
    except Exception as error:
        raise UserError(f"plugins: {location} fails with {error!r}. Mend or remove it.") from error
