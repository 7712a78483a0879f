"""Looks up another package's private names, so that a rename breaks only what needs that name."""

import pkgutil
from typing import Any, NoReturn


class PrivateNames:
    """The private names that we use of one package. A contract test resolves each of `paths`."""

    def __init__(self) -> None:
        self.paths: list[str] = []

    def find(self, path: str, feature: str) -> Any:
        """The object at "module:attribute", or a `Missing` that raises when `feature` uses it."""
        self.paths.append(path)
        try:
            return pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            return Missing(path, feature)


class Missing:
    """Stands in for a private name that is gone. Any use raises, so that a guard which depends on
    it cannot pass in silence."""

    def __init__(self, path: str, feature: str) -> None:
        package, name = path.partition(":")[0].partition(".")[0], path.replace(":", ".")
        self._message = (
            f"fastattn needs {name} for {feature}, but this version of {package} does not have "
            f"it. Upgrade fastattn, or install an older {package}"
        )

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(self._message)

    __call__ = __bool__ = __instancecheck__ = __rand__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type]:
        """Lets a class derive from a missing `autograd.Function`, though it cannot run."""
        return (type("Missing", (), {"apply": self._refuse}),)
