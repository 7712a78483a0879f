"""Our checkpoint format: a folder of JSON and safetensors. docs/models.md specifies it.

The manifest names every other file, and each of those is named after its content. A save adds
files, swaps the manifest in one rename, and only then removes the old ones.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from fastattn.files import PARTIAL_FILES, write_whole
from fastattn.models import extra
from fastattn.models.config import GenerationConfig, TransformerConfig
from fastattn.models.io.stored import Stored

with extra.required():
    import filelock
    import safetensors.torch

MANIFEST = "checkpoint.json"
FORMAT = "fastattn"
VERSION = 1
_PART = re.compile(r"(weights|optimizer|tokenizer)-[0-9a-f]{16}\.(safetensors|json)")
# Stands in the folder until it has a manifest. It tells the parts of a first save that was cut
# off, which may be replaced, from those of a model that has lost its manifest.
_FIRST_SAVE = ".first-save"
_MAX_JSON_BYTES = 2**28
_PARSING_ERRORS = (
    ArithmeticError,
    AttributeError,
    IndexError,
    RecursionError,
    TypeError,
    ValueError,
    safetensors.SafetensorError,
)


def save(folder: str | os.PathLike[str], stored: Stored, overwrite: bool) -> None:
    with locked(Path(folder)):
        if not overwrite:
            check_unused(Path(folder), "pass overwrite=True or choose another folder")
        write(Path(folder), stored)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """One writer at a time. The system releases the lock of a process that is killed."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise FileExistsError(f"{folder} is being written by another process") from None
    with lock:
        yield


def check_unused(folder: Path, advice: str) -> None:
    names = sorted(path.name for path in folder.iterdir()) if folder.exists() else []
    for name in names:
        if name in (MANIFEST, "config.json"):
            raise FileExistsError(f"{folder} already holds a model ({name}): {advice}")
    for name in names if _FIRST_SAVE not in names else []:
        if _PART.fullmatch(name):
            raise FileExistsError(
                f"{folder} holds {name}, a part of a checkpoint whose {MANIFEST} is missing: "
                "remove such parts, or choose another folder"
            )


def write(folder: Path, stored: Stored) -> None:
    """The caller holds the folder's lock."""
    if not (folder / MANIFEST).exists():
        write_whole(folder / _FIRST_SAVE, b"")
    files = {"weights": _add_tensors(folder, "weights", stored.weights)}
    if stored.optimizer is not None:
        files["optimizer"] = _add_tensors(folder, "optimizer", stored.optimizer)
    if stored.tokenizer is not None:
        files["tokenizer"] = _add(folder, "tokenizer", "json", stored.tokenizer.encode())
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "config": dataclasses.asdict(stored.config),
        "generation": dataclasses.asdict(stored.generation),
        "tasks": {name: dataclasses.asdict(task) for name, task in stored.tasks.items()},
        "files": files,
        "training": stored.training,
    }
    write_whole(folder / MANIFEST, (json.dumps(manifest, indent=2) + "\n").encode())
    current = {entry["name"] for entry in files.values()}
    for path in folder.iterdir():
        if path.name not in current and _is_ours(path):
            # Windows refuses while a reader has it open. The next save removes it.
            with contextlib.suppress(PermissionError):
                path.unlink()


def read(folder: Path, with_optimizer: bool = False) -> Stored:
    while True:
        manifest = read_json(folder / MANIFEST)
        try:
            with naming_errors(folder / MANIFEST):
                return _read(folder, manifest, with_optimizer)
        except FileNotFoundError:
            # A run in progress may have saved again since we read its manifest.
            if read_json(folder / MANIFEST) == manifest:
                raise


def read_json(path: Path) -> dict[str, Any]:
    with naming_errors(path):
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise ValueError(f"it has over {_MAX_JSON_BYTES} bytes")
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise TypeError("it holds no JSON object")
    return content


class DamagedError(ValueError):
    """A model's file cannot be used. The message names it."""


@contextlib.contextmanager
def naming_errors(path: Path | str) -> Iterator[None]:
    """Turns an error in parsing the content of `path` into one that names the file."""
    try:
        yield
    except DamagedError:
        raise
    except KeyError as error:
        raise DamagedError(f"cannot load {path}: {error} is missing from it") from error
    except _PARSING_ERRORS as error:
        raise DamagedError(f"cannot load {path}: {error}") from error


def _read(folder: Path, manifest: dict[str, Any], with_optimizer: bool) -> Stored:
    if manifest["format"] != FORMAT:
        raise ValueError(f"its format is {manifest['format']!r}, not {FORMAT!r}")
    if manifest["version"] != VERSION:
        raise ValueError(
            f"it has format version {manifest['version']!r}, and this release reads "
            f"version {VERSION}: upgrade fastattn"
        )
    config = TransformerConfig(**manifest["config"])
    generation = GenerationConfig(**manifest["generation"])
    files = manifest["files"]

    def part(role: str, parse: Callable[[bytes], Any]) -> Any:
        name = files[role]["name"]
        if not _PART.fullmatch(name):
            raise ValueError(f"{name!r} is not the name of a checkpoint's file")
        content = (folder / name).read_bytes()
        with naming_errors(folder / name):
            if hashlib.sha256(content).hexdigest() != files[role]["sha256"]:
                raise ValueError("it is damaged (its checksum is not the one that was saved)")
            return parse(content)

    resumable = with_optimizer and "optimizer" in files
    return Stored(
        config=config,
        generation=generation,
        tasks={name: GenerationConfig(**task) for name, task in manifest.get("tasks", {}).items()},
        weights=part("weights", safetensors.torch.load),
        tokenizer=part("tokenizer", bytes.decode) if "tokenizer" in files else None,
        training=manifest["training"],
        optimizer=part("optimizer", safetensors.torch.load) if resumable else None,
        origin=str(folder / MANIFEST),
    )


def _add_tensors(folder: Path, role: str, tensors: Mapping[str, Tensor]) -> dict[str, str]:
    on_cpu = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    return _add(folder, role, "safetensors", safetensors.torch.save(on_cpu))


def _add(folder: Path, role: str, suffix: str, content: bytes) -> dict[str, str]:
    digest = hashlib.sha256(content).hexdigest()
    name = f"{role}-{digest[:16]}.{suffix}"
    write_whole(folder / name, content)
    return {"name": name, "sha256": digest}


def _is_ours(path: Path) -> bool:
    """Whether a save wrote it and may remove it. A save that is killed leaves a temporary file."""
    if path.match(PARTIAL_FILES):
        name = path.name[1:].rsplit(".", 2)[0]
        return name in (MANIFEST, _FIRST_SAVE) or _PART.fullmatch(name) is not None
    return path.name == _FIRST_SAVE or _PART.fullmatch(path.name) is not None
