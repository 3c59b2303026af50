"""What a model remembers of its training data in order to read other data in the same way."""

from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from mufacet._data.chunk import Kind
from mufacet._data.covariates import CovariateSchema
from mufacet._data.kinds import resolve_name
from mufacet._runtime.log import listing

_ID_COLUMNS = ("gene_ids", "gene_id", "ensembl_id", "feature_id")


@dataclass(frozen=True)
class Features:
    """The features of one modality.

    ``slot`` is the matrix that the user named, if any. ``detection`` is the share of cells that have each feature,
    and ``unmeasured`` lists the features that a batch lacked, for the batches that lacked any. ``logged`` tells
    whether normalised values are logarithms, where that was evident.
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
            **({} if self.logged is None else {"logged": self.logged}),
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
        }
        return cls(**(saved | arrays))


@dataclass(frozen=True)
class Schema:
    """The modalities and covariates of the training data."""

    features: dict[str, Features]
    design: CovariateSchema
    batch_key: str | None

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
        return {"features": features, "design": asdict(self.design), "batch_key": self.batch_key}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        """Rebuild from the saved form."""
        features = {name: Features.from_json(entry) for name, entry in saved["features"].items()}
        return cls(features, CovariateSchema(**saved["design"]), saved["batch_key"])


def feature_ids(var: pd.DataFrame) -> pd.Index | None:
    """Give the stable identifiers that Cell Ranger and others store beside the feature names."""
    column = next((column for column in _ID_COLUMNS if column in var.columns), None)
    return None if column is None else pd.Index([str(value) for value in var[column]])
