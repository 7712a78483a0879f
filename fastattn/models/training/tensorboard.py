"""A run's curves as TensorBoard logs."""

from pathlib import Path
from typing import Any

from fastattn.files import naming
from fastattn.models import extra


class Log:
    def __init__(self, folder: Path) -> None:
        """Fails now if the package is missing or the folder cannot be made."""
        with extra.required():
            import tensorboard  # noqa: F401
        from torch.utils.tensorboard import SummaryWriter

        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._new_writer = folder, SummaryWriter
        self._writer: Any = None

    def add(self, step: int, values: dict[str, float | None]) -> None:
        with naming(self._folder):
            if self._writer is None:
                # Hides the steps that a killed run logged after its last save.
                self._writer = self._new_writer(str(self._folder), purge_step=step, flush_secs=10)
            for name, value in values.items():
                if value is not None:
                    self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        if self._writer is not None:
            with naming(self._folder):
                self._writer.close()
