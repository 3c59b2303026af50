"""A saved model on disk: one JSON manifest, and the files of weights and data that it names by checksum.

Replacing the manifest is the only step that changes which model a folder holds, so a save is atomic.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import pandas as pd
import safetensors.torch
import torch

from mufacet import __version__

FORMAT = "mufacet-model"
FORMAT_VERSION = 2
_TABLE = "__table__"


class ModelFolder:
    """The files of one model, which share a prefix."""

    def __init__(self, path: str | os.PathLike[str], prefix: str | None) -> None:
        self.path, self.prefix = Path(path).expanduser(), prefix or ""
        if Path(f"{self.prefix}model").name != f"{self.prefix}model":
            raise ValueError(f"prefix={prefix!r} is the start of a file name and cannot hold a folder.")
        self.manifest = self.file("model.json")

    def file(self, name: str) -> Path:
        """Give the path of one of the model's files."""
        return self.path / f"{self.prefix}{name}"

    def check_free(self, *, overwrite: bool) -> None:
        """Refuse to replace a model unasked, or ever to replace something else."""
        if self.path.exists() and not self.path.is_dir():
            raise FileExistsError(f"{self.path} is a file. A model is saved as a folder: choose another path.")
        if self.manifest.exists() and self._own_description() is None:
            raise FileExistsError(f"{self.manifest} is not part of a model. Choose another folder or prefix.")
        if self.manifest.exists() and not overwrite:
            raise FileExistsError(f"{self.path} already holds a model. Pass overwrite=True, or choose another folder.")

    def write(
        self, description: dict[str, Any], tensors: dict[str, torch.Tensor], write_data: Callable[[str], None] | None
    ) -> None:
        """Save a model, and with ``write_data`` its ``description["data_file"]``. A failure leaves one whole model."""
        earlier = self._own_description()
        if write_data is not None:
            self._check_replaceable(self.file(description["data_file"]), earlier)
        # Copies, because safetensors refuses tensors that share memory.
        weights = safetensors.torch.save({name: t.detach().cpu().contiguous().clone() for name, t in tensors.items()})
        header: dict[str, Any] = {"format": FORMAT, "format_version": FORMAT_VERSION, "mufacet_version": __version__}
        description = header | {"sha256": hashlib.sha256(weights).hexdigest()} | description
        superseded = self._files_of(earlier)
        try:
            with replacing(self._weights_file(description["sha256"])) as temporary:
                temporary.write_bytes(weights)
            if write_data is not None:
                description["data_token"] = uuid4().hex
                with replacing(self._staged_data_file(description)) as temporary:
                    write_data(os.fspath(temporary))
                    description["data_sha256"] = _sha256(temporary)
            with replacing(self.manifest) as temporary:
                temporary.write_text(json.dumps(description, default=_encode), encoding="utf-8")
        finally:
            current = self._files_of(self._own_description())
            for file in (superseded | self._files_of(description)) - current:
                file.unlink(missing_ok=True)
        if write_data is not None:
            os.replace(self._staged_data_file(description), self.file(description["data_file"]))

    def data_file(self, description: dict[str, Any]) -> Path:
        """Give the file of a model's data, which is still under its staged name if saving ended just before that."""
        if "data_token" in description and (staged := self._staged_data_file(description)).exists():
            return staged
        return self.file(description["data_file"])

    def read_description(self) -> dict[str, Any]:
        """Read the manifest, checking that this version understands it."""
        if not self.manifest.is_file():
            pickled = self.file("model.pt").exists()
            note = " Its model.pt is a pickle from another package, which mufacet does not open." if pickled else ""
            raise FileNotFoundError(f"There is no saved model in {self.path}: {self.manifest.name} is missing.{note}")
        with self.reporting_damage():
            description = json.loads(self.manifest.read_text(encoding="utf-8"), object_hook=_decode)
            if description["format"] != FORMAT:
                raise ValueError(f"its format is {description['format']!r}")
            newer = description["format_version"] > FORMAT_VERSION
        if newer:
            raise ValueError(
                f"The model in {self.path} has format version {description['format_version']}, newer than version "
                f"{FORMAT_VERSION}, which mufacet {__version__} reads. Upgrade mufacet to load it."
            )
        return description

    def read_tensors(self, description: dict[str, Any]) -> dict[str, torch.Tensor]:
        """Read the weights that a manifest names."""
        with self.reporting_damage():
            file = self._weights_file(description["sha256"])
            weights = file.read_bytes()
            if hashlib.sha256(weights).hexdigest() != description["sha256"]:
                raise ValueError(f"{file.name} does not match its checksum")
            return safetensors.torch.load(weights)

    @contextmanager
    def reporting_damage(self) -> Iterator[None]:
        """Turn whatever goes wrong while interpreting the files into one error that names them."""
        try:
            yield
        except (PermissionError, MemoryError):
            raise
        except Exception as error:
            raise ValueError(
                f"The model in {self.path} is damaged or incomplete ({type(error).__name__}: {error}). "
                "Copy the whole folder again, or save the model anew."
            ) from error

    def _own_description(self) -> dict[str, Any] | None:
        """Read the manifest, unless there is none or it is another program's file."""
        with suppress(OSError, ValueError):
            description = json.loads(self.manifest.read_text(encoding="utf-8"))
            if isinstance(description, dict) and description.get("format") == FORMAT:
                return description
        return None

    def _files_of(self, description: dict[str, Any] | None) -> set[Path]:
        """Give the files whose names belong to one save alone."""
        if description is None:
            return set()
        staged = [self._staged_data_file(description)] if "data_token" in description else []
        return {self._weights_file(description["sha256"]), *staged}

    def _check_replaceable(self, file: Path, earlier: dict[str, Any] | None) -> None:
        if not file.exists():
            return
        if earlier is not None and file == self.file(earlier["data_file"] or ""):
            # Format 1 has no checksum of the data, and a save that was cut short left that of the model before.
            if "data_sha256" not in earlier or self.data_file(earlier) != file:
                return
            if _sha256(file) == earlier["data_sha256"]:
                return
        raise FileExistsError(f"{file} is not part of a model, or has changed since. Choose another folder or prefix.")

    def _staged_data_file(self, description: dict[str, Any]) -> Path:
        suffix = Path(description["data_file"]).suffix
        return self.file(f"data-{bytes.fromhex(description['data_token']).hex()}{suffix}")

    def _weights_file(self, checksum: str) -> Path:
        # Going through bytes keeps a manifest from naming a file elsewhere.
        return self.file(f"weights-{bytes.fromhex(checksum)[:8].hex()}.safetensors")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a temporary path, whose file takes the place of ``path`` once it is complete and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid4().hex}-{path.name}")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        with suppress(FileNotFoundError):
            temporary.unlink()


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _encode(value: Any) -> Any:
    if isinstance(value, pd.DataFrame):
        columns = [{"name": name, "dtype": str(c.dtype), "values": c.tolist()} for name, c in value.items()]
        return {_TABLE: {"index": value.index.tolist(), "index_name": value.index.name, "columns": columns}}
    if isinstance(value, np.ndarray | np.generic | pd.Index | pd.Series):
        return value.tolist()
    raise TypeError(f"A {type(value).__name__} cannot be saved as JSON.")


def _decode(entry: dict[str, Any]) -> Any:
    if _TABLE not in entry:
        return entry
    table = entry[_TABLE]
    index = pd.Index(table["index"], name=table["index_name"])
    return pd.DataFrame({c["name"]: pd.Series(c["values"], index, c["dtype"]) for c in table["columns"]}, index)
