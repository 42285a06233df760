"""Import plugins, which register a user's own parts, such as callbacks and optimizers.

This module does not import MindSpore.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

from transformer.config import schema  # noqa: F401 (This import fills the registry.)
from transformer.config.fields import Section
from transformer.config.registry import register
from transformer.utils.errors import UserError

__all__ = ["Options", "import_plugin", "register"]


class Options(Section):
    """The base class for the config keys of your own callback, optimizer or other part.

    Declare each key as a field of this pydantic model. An unknown key in a config is an error.
    """


def import_plugin(location: str) -> None:
    """Run a Python file, or import a module, so that the classes in it are registered."""
    try:
        if not location.endswith(".py"):
            importlib.import_module(location)
        elif not _is_imported(location):
            name = f"mindseq_plugin_{Path(location).stem}"
            spec: Any = importlib.util.spec_from_file_location(name, location)
            module = sys.modules[name] = importlib.util.module_from_spec(spec)
            try:
                spec.loader.exec_module(module)
            except BaseException:
                del sys.modules[name]
                raise
    except Exception as error:
        raise UserError(
            f"plugins: importing {location} fails with {error!r}. Fix the plugin, or remove it "
            "from the config."
        ) from error


def _is_imported(path: str) -> bool:
    return any(getattr(module, "__file__", None) == path for module in [*sys.modules.values()])
