"""Imports from the `models` extra, which the bare model does without."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def required() -> Iterator[None]:
    """Wraps imports, so that a missing package's message says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        message = (
            f"{package} is not installed: run pip install {package}, "
            "or pip install '.[models]' in fastattn's checkout"
        )
        raise ModuleNotFoundError(message, name=error.name) from error
