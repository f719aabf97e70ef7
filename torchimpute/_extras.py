"""Import an optional dependency when it is first used."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"this needs {module}, which could not be imported ({error}); install torchimpute's "
            f'"{extra}" extra: pip install ".[{extra}]" in its checkout'
        ) from error
