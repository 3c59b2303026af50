"""Who owns which field. Each result's entry in ``uns`` holds a record of what its call wrote and built on."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from mufacet import _keys
from mufacet._data.covariates import as_strings
from mufacet._data.lookup import Data, modalities_of, obs_column


class Field(NamedTuple):
    """``slot[name]``, such as ``obs["scmcs"]``, of the object itself or of the modality ``holder``."""

    slot: str
    name: str
    holder: str | None = None

    def __str__(self) -> str:
        return ("" if self.holder is None else f"mod[{self.holder!r}].") + f"{self.slot}[{self.name!r}]"

    def owner(self, data: Data) -> Data:
        """Give the object that has the slot."""
        return data if self.holder is None else modalities_of(data)[self.holder]

    def container(self, data: Data) -> Any:
        """Give the slot."""
        return getattr(self.owner(data), self.slot)

    def exists(self, data: Data) -> bool:
        """Tell whether the object has this field."""
        if self.holder is not None and self.holder not in modalities_of(data):
            return False
        container = self.container(data)
        return self.name in (container.columns if self.slot in ("obs", "var") else container)


@dataclass
class Record:
    """The ``call`` behind a result, the ``fields`` that it wrote, and those whose change makes it stale (``uses``).

    ``labels`` holds the categories of its ``obs`` columns, and ``order`` counts up with each result that is written.
    """

    call: str
    fields: list[Field] = field(default_factory=list)
    uses: list[Field] = field(default_factory=list)
    labels: dict[str, list[str]] = field(default_factory=dict)
    order: int = 0

    def to_json(self) -> str:
        """Give the stored form, which is one string so that any file can hold it."""
        return json.dumps(vars(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Rebuild from the stored form."""
        saved = json.loads(text)
        return cls(**saved | {part: [Field(*entry) for entry in saved[part]] for part in ("fields", "uses")})

    def is_edited(self, data: Data, entry: Field) -> bool:
        """Tell whether a column has labels that were not written, such as the user's names for clusters."""
        if entry.slot != "obs" or entry.name not in self.labels or not entry.exists(data):
            return False
        return not set(labels_in(data, entry.name)) <= set(self.labels[entry.name])


def labels_in(data: Data, column: str) -> list[str]:
    """List the labels that occur in a column of ``obs``."""
    return list(as_strings(obs_column(data, column)).categories)


def clustering_fields(column: str) -> list[Field]:
    """List a clustering's column, its confidence, and the embedding or subspace behind it."""
    return [Field("obs", column), Field("obs", _keys.confidence(column)), Field("obsm", _keys.embedding(column))]


def model_fields(data: Data, key: str) -> list[Field]:
    """List all that either model can write under a key."""
    loadings = [Field("varm", key, holder) for holder in modalities_of(data)] or [Field("varm", key)]
    tables = [Field("obsm", name) for name in (_keys.membership(key), _keys.modality_weights(key))]
    return [*clustering_fields(key), Field("obs", _keys.leaf(key)), *tables, *loadings]


def stored_record(entry: object) -> Record | None:
    """Give the record in an entry of ``uns``, if it has one."""
    is_recorded = isinstance(entry, Mapping) and isinstance(entry.get(_keys.RECORD), str)
    return Record.from_json(entry[_keys.RECORD]) if is_recorded else None  # type: ignore[index]
