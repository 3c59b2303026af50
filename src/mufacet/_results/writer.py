"""The one writer of results. It replaces only what the same call wrote before, and writes all or nothing."""

import re
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any, Self

import numpy as np
import pandas as pd

from mufacet import _keys
from mufacet._data.lookup import Data, check_is_data, in_memory
from mufacet._results.ownership import is_numbered_clustering, records_of
from mufacet._results.records import Field, Record, clustering_fields, model_fields
from mufacet._results.storable import as_clustering, storable
from mufacet._runtime.log import logger


class Writer:
    """Collects the result of ``call`` under ``key``, and stores it when the ``with`` block ends without an error.

    Claim each field before the work starts, so that a clash costs no time. Arrays follow ``data.obs_names``.

    ``uses`` are the fields that the result is computed from: it is removed when one of them is replaced. The earlier
    result under the key goes whole, unless ``extend`` keeps those of its fields that are not written again. With a
    ``key`` of ``None`` nothing is stored.
    """

    def __init__(
        self, data: Data, call: str, key: str | None, *, uses: Iterable[Field] = (), extend: bool = False
    ) -> None:
        _check_writable(data, key)
        self.data, self.key, self._extend, self._started = data, key, extend, time.perf_counter()
        self._records = records_of(data)
        order = 1 + max((record.order for record in self._records.values()), default=0)
        self._record = Record(call, uses=list(uses), order=order)
        self._values: dict[Field, Any] = {}
        self._unchanged: set[Field] = set()
        self._companions: list[Writer] = []
        earlier = None if key is None else self._records.get(key)
        self._earlier = earlier if earlier is not None and earlier.call == call else Record(call)
        if key is not None and self._earlier is not earlier:
            self.claim(Field("uns", key))
        self.protect(*self._record.uses)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if error_type is not None:
            return
        written = [] if self.key is None else self._commit()
        added = f"; added {', '.join(map(str, written))}" if written else ""
        logger.info("%s finished in %.1f s%s", self._record.call, time.perf_counter() - self._started, added)

    def claim(self, *fields: Field) -> None:
        """Refuse to go on if a field holds anything but this call's earlier result."""
        for entry in fields:
            if not entry.exists(self.data):
                continue
            if self._earlier.is_edited(self.data, entry):
                whose = "whose labels you have changed"
            elif entry in self._earlier.fields:
                continue
            elif owner := self._owner_of(entry):
                whose = f"which is a result of {owner.call}"
            else:
                whose = f"which {self._record.call} did not write"
            raise ValueError(
                f"key_added={self.key!r} would replace {entry}, {whose}. "
                "Choose another key_added, or rename or delete that first."
            )

    def claim_clustering(self, column: str) -> None:
        """Claim a clustering with its confidence and embedding."""
        if self._owner_of(Field("obs", column)) is None and is_numbered_clustering(self.data, column):
            self._earlier.fields += [part for part in model_fields(self.data, column) if self._owner_of(part) is None]
        self.claim(*clustering_fields(column))

    def claim_facets(self) -> None:
        """Claim the clusterings ``key_1``, ``key_2``, ..., whose number is not known before the work is done."""
        numbered = re.compile(rf"(?:X_)?({re.escape(str(self.key))}_[1-9]\d*)(?:_confidence)?")
        for name in [*self.data.obs.columns, *self.data.obsm]:
            if match := numbered.fullmatch(str(name)):
                self.claim_clustering(match[1])

    def protect(self, *fields: Field) -> None:
        """Refuse to go on if storing the result would replace or remove one of the call's inputs."""
        for entry in self._outdated().intersection(fields):
            raise ValueError(
                f"This call builds on {entry} and would also replace it. Pass another key_added, such as "
                f"key_added='new_{self.key}'."
            )

    def leave_dependents(self, *fields: Field) -> None:
        """Declare that fields get the values that they have, so that results computed from them still hold."""
        self._unchanged.update(fields)

    def companion(self, call: str, key: str, *, uses: Iterable[Field]) -> "Writer":
        """Start another result, which is stored or dropped together with this one."""
        self._companions.append(Writer(self.data, call, key, uses=uses))
        return self._companions[-1]

    def put(self, entry: Field, value: Any) -> None:
        """Add a field to the result."""
        self.claim(entry)
        self._values[entry] = value

    def get(self, entry: Field) -> Any:
        """Give the value that a field is to have so far, or ``None``."""
        if entry not in self._values and self._extend and entry in self._earlier.fields and entry.exists(self.data):
            return entry.container(self.data)[entry.name]
        return self._values.get(entry)

    def labels(self, column: str, labels: np.ndarray | pd.Categorical, confidence: np.ndarray | None = None) -> None:
        """Add a column of labels or of cluster codes, with each cell's confidence."""
        labels = labels if isinstance(labels, pd.Categorical) else as_clustering(np.asarray(labels))
        self.put(Field("obs", column), labels)
        self._record.labels[column] = [str(label) for label in labels.categories]
        if confidence is not None:
            self.put(Field("obs", _keys.confidence(column)), np.array(confidence, dtype=np.float32))

    def embedding(self, name: str, points: np.ndarray) -> None:
        """Add a float32 copy of an array as ``obsm[name]``."""
        self.put(Field("obsm", name), np.array(points, dtype=np.float32, order="C"))

    def result(self, params: Mapping[str, Any], **entries: Any) -> None:
        """Set ``uns[key]``, which every result needs. Entries that are ``None`` are left out."""
        if self.key is not None:
            self._values[Field("uns", self.key)] = storable({"params": params, **entries})

    def _owner_of(self, entry: Field) -> Record | None:
        if entry.slot == "uns":
            return self._records.get(entry.name)
        return next((record for record in self._records.values() if entry in record.fields), None)

    def _outdated(self) -> set[Field]:
        """Give the fields that are replaced, with all that was computed from them. The user's edits are spared."""
        if self.key is None:
            return set()
        outdated = {Field("uns", self.key), *self._values}
        outdated |= set() if self._extend else self._unedited(self._earlier)
        remaining = {key: record for key, record in self._records.items() if key != self.key}
        while stale := [key for key, r in remaining.items() if (outdated - self._unchanged).intersection(r.uses)]:
            for key in stale:
                outdated |= {Field("uns", key), *self._unedited(remaining.pop(key))}
        columns = [entry.name for entry in outdated if entry.slot == "obs" and entry.exists(self.data)]
        colors = [Field("uns", _keys.colors(column)) for column in columns]
        return outdated.union(entry for entry in colors if entry.name not in self._records)

    def _unedited(self, record: Record) -> set[Field]:
        return {entry for entry in record.fields if not record.is_edited(self.data, entry)}

    def _recorded_values(self) -> dict[Field, Any]:
        """Give the values to write, with the record added to the entry in ``uns``."""
        record, earlier, own = self._record, self._earlier, Field("uns", str(self.key))
        kept = [entry for entry in earlier.fields if entry not in self._values] if self._extend else []
        record.fields = [*kept, *(entry for entry in self._values if entry != own)]
        record.labels |= {entry.name: earlier.labels[entry.name] for entry in kept if entry.name in earlier.labels}
        return self._values | {own: self._values[own] | {_keys.RECORD: record.to_json()}}

    def _commit(self) -> list[Field]:
        writers = [self, *self._companions]
        values = {entry: value for writer in writers for entry, value in writer._recorded_values().items()}
        outdated = set().union(*(writer._outdated() for writer in writers))
        removed = [entry for entry in outdated if entry not in values and entry.exists(self.data)]
        _make_actual(self.data, None)
        with ExitStack() as undo:
            for entry in [*values, *removed]:
                _make_actual(entry.owner(self.data), entry.slot)
                undo.callback(_restore, self.data, entry, *_snapshot(self.data, entry))
                if entry in values:
                    entry.container(self.data)[entry.name] = values[entry]
                else:
                    del entry.container(self.data)[entry.name]
            undo.pop_all()
        return list(values)


def _check_writable(data: Data, key: str | None) -> None:
    check_is_data(data)
    if key is None:
        return
    if not isinstance(key, str) or key in ("", ".", "..", "_index") or "/" in key:
        raise ValueError(f"key_added={key!r} could not be saved to a file. Use a name with no '/' in it.")
    if data.is_view and data.isbacked:
        raise ValueError(
            "Results cannot be stored in a view of a backed file. Write the subset to its own file with "
            "`.copy(filename)`, or use the model classes, which return results instead of storing them."
        )


def _make_actual(data: Data, slot: str | None) -> None:
    """Give a view its own data, so that writing leaves its parent alone, and read a table that is still on disk."""
    if data.is_view or not isinstance(data.obs, pd.DataFrame):
        data.obs = in_memory(data.obs).copy()
    if slot == "var" and not isinstance(data.var, pd.DataFrame):
        data.var = in_memory(data.var)


def _snapshot(data: Data, entry: Field) -> tuple[Any, int | None]:
    """Give a field's value and its position in its slot, which is ``None`` if there is no such field."""
    container = entry.container(data)
    return (container[entry.name], list(container).index(entry.name)) if entry.exists(data) else (None, None)


def _restore(data: Data, entry: Field, value: Any, position: int | None) -> None:
    container = entry.container(data)
    if position is None:
        if entry.exists(data):
            del container[entry.name]
    elif isinstance(container, pd.DataFrame) and not entry.exists(data):
        container.insert(position, entry.name, value)
    else:
        container[entry.name] = value
