"""What a model remembers of its training data in order to read other data in the same way."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd

from mufacet._data.chunk import Kind
from mufacet._data.covariates import CovariateSchema
from mufacet._data.kinds import resolve_name
from mufacet._data.names import find_features
from mufacet._runtime.log import listing


@dataclass(frozen=True)
class Features:
    """The features of one modality.

    ``slot`` is the matrix that the user named, if any. ``detection`` is the share of cells that have each feature,
    and ``unmeasured`` lists the features that a batch lacked, for the batches that lacked any. ``logged`` tells
    whether normalised values are logarithms, where that was evident. ``ids`` and ``symbols`` are other names.

    ``set_aside`` lists, by reason, the features that must not shape the embedding, and ``trusted`` those whose zeros
    the user has vouched for. Where several peaks are calls of one, ``merged_into`` gives the one that holds their
    counts.
    """

    kind: Kind
    names: pd.Index
    ids: pd.Index | None
    slot: str | None
    is_counts: bool
    preferred: np.ndarray | None
    detection: np.ndarray
    unmeasured: dict[str, list[int]]
    logged: bool | None = None
    symbols: pd.Index | None = None
    set_aside: dict[str, list[int]] = field(default_factory=dict)
    trusted: list[int] = field(default_factory=list)
    merged_into: np.ndarray | None = None

    @property
    def excluded(self) -> np.ndarray:
        """The positions of the features that are set aside."""
        return np.array(sorted({position for positions in self.set_aside.values() for position in positions}), int)

    def find(self, wanted: Sequence[str]) -> np.ndarray:
        """Give the positions of features by any of their names, or -1."""
        others = {"symbol": self.symbols, "gene_ids": self.ids}
        columns = {key: np.asarray(names) for key, names in others.items() if names is not None}
        return find_features(wanted, pd.DataFrame(columns, index=self.names))

    def holders_of(self, positions: np.ndarray) -> np.ndarray:
        """Give the features that hold the counts of some features, and so have their estimates and loadings."""
        return positions if self.merged_into is None else self.merged_into[positions]

    def to_json(self) -> dict[str, Any]:
        """Give the saved form."""
        return {
            "kind": self.kind,
            "names": [str(name) for name in self.names],
            "ids": None if self.ids is None else list(self.ids),
            "slot": self.slot,
            "is_counts": self.is_counts,
            "preferred": None if self.preferred is None else np.flatnonzero(self.preferred).tolist(),
            "detection": self.detection.tolist(),
            "unmeasured": self.unmeasured,
            "logged": self.logged,
            "symbols": None if self.symbols is None else list(self.symbols),
            "set_aside": self.set_aside,
            "trusted": self.trusted,
            "merged_into": self.merged_into,
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        """Rebuild from the saved form."""
        names, ids, preferred = saved["names"], saved["ids"], saved["preferred"]
        arrays: dict[str, Any] = {
            "names": pd.Index(names),
            "ids": None if ids is None else pd.Index(ids),
            "preferred": None if preferred is None else np.isin(np.arange(len(names)), preferred),
            "detection": np.array(saved["detection"], dtype=np.float64).reshape(len(names)),
            "symbols": None if saved.get("symbols") is None else pd.Index(saved["symbols"]),
            "merged_into": None if saved.get("merged_into") is None else np.array(saved["merged_into"]),
        }
        return cls(**(saved | arrays))


@dataclass(frozen=True)
class Schema:
    """The modalities and covariates of the training data, and whether empty droplets are to be left out."""

    features: dict[str, Features]
    design: CovariateSchema
    batch_key: str | None
    drop_empty: bool = False

    @property
    def var_names(self) -> dict[str, pd.Index]:
        """The names of each modality's features."""
        return {name: features.names for name, features in self.features.items()}

    @property
    def kinds(self) -> dict[str, Kind]:
        """The kind of each modality."""
        return {name: features.kind for name, features in self.features.items()}

    def resolve(self, modality: str) -> str:
        """Give the model's name for a modality, which may be asked for by any usual name of its kind."""
        name = resolve_name(modality, self.kinds)
        if name is None:
            raise ValueError(f"Unknown modality {modality!r}. The model has {listing(self.features)}.")
        return name

    def to_json(self) -> dict[str, Any]:
        """Give the saved form."""
        features = {name: features.to_json() for name, features in self.features.items()}
        return {
            "features": features,
            "design": asdict(self.design),
            "batch_key": self.batch_key,
            "drop_empty": self.drop_empty,
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        """Rebuild from the saved form."""
        features = {name: Features.from_json(entry) for name, entry in saved["features"].items()}
        return cls(features, CovariateSchema(**saved["design"]), saved["batch_key"], saved.get("drop_empty", False))
