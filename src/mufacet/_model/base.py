"""What SCMCS and SCMNMF share: their data, mapping new cells, saving and loading."""

import os
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from mufacet import _keys
from mufacet._data.counts import Layer
from mufacet._data.dataset import Dataset
from mufacet._data.lookup import Data, as_list, facet_keys, find_obs_column
from mufacet._data.reading import read_dataset, read_query
from mufacet._data.schema import Schema
from mufacet._data.sources import Modalities
from mufacet._io.model_folder import ModelFolder
from mufacet._model.estimates import check_library_size, estimate_table, table_columns
from mufacet._model.following import follow
from mufacet._model.persistence import copy_model, load_model, pickled_state, restore_pickled, save_model
from mufacet._model.reference import N_NEIGHBORS, Reference
from mufacet._model.scvi_base import ManagerlessModel, registry_of
from mufacet._model.setups import claim_setup, remember_setup
from mufacet._results.writer import as_clustering
from mufacet._runtime.devices import resolve_device
from mufacet._runtime.log import listing


class MultiomeModel(ManagerlessModel):
    """A scvi-tools model whose learned state is ``module``, which ``_module_cls(**module.config)`` rebuilds."""

    _module_cls: ClassVar[Any]
    _require_counts: ClassVar[bool] = True
    # Saved as JSON and restored by ``load``, which does not call ``__init__``.
    _saved_attributes: ClassVar[tuple[str, ...]] = ("init_params_", "history_", "key_")

    # The counts of ``adata``; the same again if that is the training data.
    _dataset: Dataset | None
    _training_dataset: Dataset | None

    __getstate__, __setstate__ = pickled_state, restore_pickled
    __copy__ = __deepcopy__ = copy_model

    def __init__(self, mdata: Data) -> None:
        arguments, dataset = claim_setup(type(self).__name__, mdata)
        dataset = dataset or read_dataset(mdata, **arguments, require_counts=self._require_counts)
        self._initialize(dataset.schema, arguments, dataset.n_cells)
        self._adata = mdata
        self._dataset = self._training_dataset = dataset

    def _initialize(self, schema: Schema, setup_args: dict[str, Any], n_cells: int) -> None:
        super().__init__(registry=registry_of(type(self).__name__, setup_args, schema, n_cells))
        self.schema = schema
        self.module = None
        self.init_params_: dict[str, Any] = {}
        # The key of this model's results, by which the facets of its embedding are known.
        self.key_ = type(self).__name__.lower()
        self._dataset = self._training_dataset = None
        self._saved_fingerprint = ""
        self._saved_reference = Reference()
        # What ``_embed`` worked out for the model's own cells, and for a query while it is in use.
        self._embedded: WeakKeyDictionary[Dataset, Any] = WeakKeyDictionary()

    @classmethod
    def setup_mudata(
        cls,
        mdata: Data,
        *,
        modalities: Modalities = None,
        layer: Layer = None,
        batch_key: str | None = None,
        categorical_covariate_keys: Sequence[str] | None = None,
        continuous_covariate_keys: Sequence[str] | None = None,
    ) -> None:
        """Check a MuData or AnnData and take a copy of its counts for a model. Nothing is written to it.

        Parameters
        ----------
        mdata
            Raw counts. Cells are paired by barcode, and may lack a modality.
        modalities
            The names to use, or a mapping from name to ``"rna"``, ``"atac"`` or ``"adt"``. By default, all
            whose kind is evident.
        layer
            Where the counts are: a layer, ``"X"`` or ``"raw"``, or a mapping from modality to one of those.
            By default they are looked for.
        batch_key
            A column of the top-level ``obs`` or a modality's, whose effect is removed.
        categorical_covariate_keys, continuous_covariate_keys
            Further columns whose effects are removed.
        """
        arguments: dict[str, Any] = {
            "modalities": dict(modalities) if isinstance(modalities, Mapping) else _optional_list(modalities),
            "layer": dict(layer) if isinstance(layer, Mapping) else layer,
            "batch_key": batch_key,
            "categorical_covariate_keys": _optional_list(categorical_covariate_keys),
            "continuous_covariate_keys": _optional_list(continuous_covariate_keys),
        }
        dataset = read_dataset(mdata, **arguments, require_counts=cls._require_counts)
        remember_setup(cls.__name__, mdata, arguments, dataset)

    @classmethod
    def setup_anndata(cls, adata: Data, **kwargs: Any) -> None:
        """Do the same as :meth:`setup_mudata`."""
        cls.setup_mudata(adata, **kwargs)

    @property
    def adata(self) -> Data | None:
        """The object that methods use when they are given none: the training data, or what was given to ``load``."""
        return self._adata

    @adata.setter
    def adata(self, data: Data) -> None:
        fingerprint, dataset = self._fingerprint(), read_query(data, self.schema)
        self._adata, self._dataset, self._saved_fingerprint = data, dataset, fingerprint
        self._training_dataset = dataset if dataset.fingerprint == fingerprint else None

    @property
    def dataset(self) -> Dataset:
        """The checked and aligned counts of :attr:`adata`."""
        if self._dataset is None:
            raise ValueError("This model was loaded without data. Pass the cells as `mdata`, here or to `load`.")
        return self._dataset

    def get_latent_representation(
        self,
        mdata: Data | None = None,
        *,
        modalities: Modalities = None,
        layer: Layer = None,
        batch_key: str | None = None,
    ) -> np.ndarray:
        """Embed the model's own cells or new ones.

        Parameters
        ----------
        mdata
            New cells, which may have features in another order or missing, unseen batches, or fewer modalities.
        modalities, layer, batch_key
            Which modalities of ``mdata`` to use, and where its counts and batches are, if that is not evident.

        Returns
        -------
        A float32 array with a row for each of ``mdata.obs_names``.
        """
        self._require_trained()
        dataset = self._dataset_of(mdata, modalities=modalities, layer=layer, batch_key=batch_key)
        return dataset.to_user_order(self._embed(dataset))

    def predict(
        self,
        mdata: Data | None = None,
        *,
        labels: str | Sequence[str] | None = None,
        n_neighbors: int = N_NEIGHBORS,
        modalities: Modalities = None,
        layer: Layer = None,
        batch_key: str | None = None,
    ) -> pd.DataFrame:
        """Give cells the clusters, facets and annotations of the training data.

        Parameters
        ----------
        mdata
            New cells, as for :meth:`get_latent_representation`.
        labels
            Annotations to transfer: columns of the training data's ``obs``, or those given to :meth:`save`.
            By default, all that were saved.
        n_neighbors
            The number of reference cells that vote on a facet or annotation.
        modalities, layer, batch_key
            Which modalities of ``mdata`` to use, and where its counts and batches are, if that is not evident.

        Returns
        -------
        A table indexed by ``mdata.obs_names``. It has a categorical column for the clusters (``"scmcs"`` or
        ``"scmnmf"``), each facet and each annotation, and after each a ``"<column>_confidence"`` from 0 to 1.
        """
        self._require_trained()
        check_n_neighbors(n_neighbors)
        reference = self._reference(labels)
        dataset = self._dataset_of(mdata, modalities=modalities, layer=layer, batch_key=batch_key)
        embedding = self._embed(dataset)
        codes, confidence = self._assign(dataset, embedding)
        table = {
            self.key_: as_clustering(dataset.to_user_order(codes), getattr(self, "n_clusters", None)),
            _keys.confidence(self.key_): dataset.to_user_order(confidence).astype(np.float32),
        }
        for column in reference.voters:
            table[column], table[_keys.confidence(column)] = reference.transfer(column, dataset, embedding, n_neighbors)
        return pd.DataFrame(table, index=dataset.user_names)

    def get_imputed(
        self,
        modality: str,
        *,
        mdata: Data | None = None,
        features: str | Sequence[str] | None = None,
        library_size: float | None = None,
        modalities: Modalities = None,
        layer: Layer = None,
        batch_key: str | None = None,
    ) -> pd.DataFrame:
        """Estimate a modality in every cell, whether or not it was measured there.

        Parameters
        ----------
        modality
            One of the model's modalities.
        mdata
            New cells, as for :meth:`get_latent_representation`.
        features
            The names of the features to give. By default all, also those left out of training.
        library_size
            The total count to scale each cell to. By default its own, or a typical one where it lacks the modality.
        modalities, layer, batch_key
            Which modalities of ``mdata`` to use, and where its counts and batches are, if that is not evident.

        Returns
        -------
        Cells by features: expected counts for RNA and ADT, and the probability of a fragment for ATAC.
        """
        self._require_trained()
        dataset = self._dataset_of(mdata, modalities=modalities, layer=layer, batch_key=batch_key)
        name = dataset.resolve(modality)
        check_library_size(library_size, dataset, [name])
        columns = table_columns(dataset, name, features)
        return estimate_table(
            dataset, dataset.var_names[name][columns], self._estimator(dataset, name, columns, library_size)
        )

    def save(
        self,
        dir_path: str | os.PathLike[str],
        prefix: str | None = None,
        overwrite: bool = False,
        save_anndata: bool = False,
        *,
        labels: str | Sequence[str] | None = None,
    ) -> None:
        """Save the model as JSON and safetensors. If saving fails, a model that was there before is unharmed.

        Parameters
        ----------
        dir_path
            The folder, which is made if need be. Other files in it are left alone.
        prefix
            The start of the file names, so that models can share a folder.
        overwrite
            Whether to replace a model that is there.
        save_anndata
            Whether to save the data too.
        labels
            Columns of the training data's ``obs`` that the loaded model can transfer without that data.
            Facets are always kept; other columns may be confidential, and are kept only when named.
        """
        self._require_trained()
        folder = ModelFolder(dir_path, prefix)
        folder.check_free(overwrite=overwrite)
        if save_anndata and self.adata is None:
            raise ValueError("save_anndata=True, but this model was loaded without data.")
        save_model(self, self._reference(labels), folder, self.adata if save_anndata else None)

    @classmethod
    def load(
        cls,
        dir_path: str | os.PathLike[str],
        adata: Data | None = None,
        accelerator: str = "auto",
        *,
        mdata: Data | None = None,
        prefix: str | None = None,
    ) -> Self:
        """Load a saved model. No code in the files is run.

        Parameters
        ----------
        dir_path
            The folder given to :meth:`save`.
        adata, mdata
            Two names for the object that methods use when they are given none: the training data or a query.
        accelerator
            ``"auto"``, ``"cpu"``, ``"gpu"``, ``"cuda"`` or ``"mps"``.
        prefix
            The prefix given to :meth:`save`.
        """
        if adata is not None and mdata is not None:
            raise TypeError("`adata` and `mdata` are two names for one argument. Pass one.")
        device = resolve_device(accelerator)
        model = load_model(cls, ModelFolder(dir_path, prefix), mdata if adata is None else adata)
        model.to_device(device)
        return model

    @abstractmethod
    def _embed(self, dataset: Dataset) -> np.ndarray:
        """Give the float32 embedding of a data set's cells, in its order."""

    @abstractmethod
    def _assign(self, dataset: Dataset, embedding: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give the cluster code of each of a data set's cells, and the confidence in it."""

    @abstractmethod
    def _estimator(
        self, dataset: Dataset, name: str, features: np.ndarray, library_size: float | None
    ) -> Callable[[np.ndarray], np.ndarray]:
        """Give a function from rows of a data set to float32 estimates of some features of a modality."""

    @classmethod
    def _check_model(cls, model: object) -> None:
        """Refuse a ``model=`` argument that cannot map cells."""
        if not isinstance(model, cls):
            expected = "SCMCS or SCMNMF" if cls is MultiomeModel else cls.__name__
            raise TypeError(
                f"`model` must be a trained {expected}, not a {type(model).__name__}. Open a saved one with `load`."
            )
        model._require_trained()

    def _begin_training(self) -> Dataset:
        """Give the training data, and forget the voters that were embedded by earlier weights."""
        if self._training_dataset is None:
            raise ValueError(
                "This model was loaded without its training data, so it can map cells but not train. "
                f"To train on other data, call {type(self).__name__}.setup_mudata and build a new model."
            )
        self._saved_reference = Reference()
        return self._training_dataset

    def _dataset_of(
        self,
        mdata: Data | None,
        *,
        modalities: Modalities = None,
        layer: Layer = None,
        batch_key: str | None = None,
        copy: bool = False,
    ) -> Dataset:
        """Align data to the model. Its own object is not read again, as it may since have been normalised in place.

        A data set that outlives the user's call needs a ``copy`` of the counts, for the same reason.
        """
        if mdata is None:
            mdata = self._adata
        given: dict[str, Any] = {"modalities": modalities, "layer": layer, "batch_key": batch_key}
        as_set_up = all(value is None or _same(value, self.get_setup_arg(name)) for name, value in given.items())
        if mdata is self._adata and (as_set_up or mdata is None):
            return follow(mdata, self.dataset, lambda: read_query(mdata, self.schema, **given, copy=copy))
        return read_query(mdata, self.schema, **given, copy=copy)

    def _embed_rows(self, dataset: Dataset, rows: np.ndarray) -> np.ndarray:
        """Give the embedding at some ascending rows, reading only those cells, or none if it is known."""
        return self._embed(dataset)[rows] if dataset in self._embedded else self._embed(dataset.subset(rows))

    def _fingerprint(self) -> str:
        return self._saved_fingerprint or self.dataset.fingerprint

    def _reference(self, labels: str | Sequence[str] | None) -> Reference:
        """Give voters for the facets and the labels, from the training data where it is at hand and has them."""
        reference, wanted = self._saved_reference, as_list(labels)
        if self._training_dataset is not None:
            data = self._adata
            live = [c for c in wanted if c not in reference.voters or find_obs_column(data, c) is not None]
            use_rep = _keys.embedding(self.key_)
            if live or facet_keys(data, use_rep):
                dataset = self._training_dataset.within(data)
                reference = reference.updated(Reference.gather(data, dataset, self._embed_rows, live, use_rep))
        if missing := [column for column in wanted if column not in reference.voters]:
            raise KeyError(
                f"This model was loaded without its training data, and holds no labels {listing(missing)} (it has "
                f"{listing(reference.voters)}). Save it with labels={missing!r}, or pass the training data to `load`."
            )
        return reference if labels is None else reference.only(wanted)


def check_n_neighbors(n_neighbors: int) -> None:
    """Refuse a number of voters that is not a positive integer."""
    if not isinstance(n_neighbors, int | np.integer) or n_neighbors < 1:
        raise ValueError(f"n_neighbors must be a positive integer, not {n_neighbors!r}.")


def _optional_list(names: str | Sequence[str] | None) -> list[str] | None:
    return None if names is None else as_list(names)


def _same(given: Any, stored: Any) -> bool:
    return given == stored if isinstance(given, str | Mapping) else list(given) == stored
