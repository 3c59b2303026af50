"""What SCMCS and SCMNMF share: their data, mapping new cells, saving and loading."""

import os
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from torch import Tensor

from mufacet import _keys
from mufacet._checks import check_count
from mufacet._data.chunk import Chunk
from mufacet._data.counts import Layer
from mufacet._data.dataset import Dataset
from mufacet._data.lookup import Data, as_list, find_obs_column, obs_column
from mufacet._data.reading import locate, read_dataset, read_query
from mufacet._data.schema import Schema
from mufacet._data.sources import Modalities
from mufacet._embedding.findings import warn_of_query
from mufacet._embedding.joint import JointSpace
from mufacet._io.model_folder import ModelFolder
from mufacet._model.estimates import Batches, Estimator, batch_codes, check_estimates, estimate_table, table_columns
from mufacet._model.persistence import copy_model, load_model, pickled_state, save_model
from mufacet._model.projection import Projection
from mufacet._model.reference import Reference, holds_embedding
from mufacet._model.scvi_base import ManagerlessModel, registry_of
from mufacet._model.transfer import Query, Source, linear_encodings, summarize
from mufacet._results.stored import facet_keys
from mufacet._runtime.devices import computing, resolve_device
from mufacet._runtime.log import listing, muted


class MultiomeModel(ManagerlessModel):
    """A scvi-tools model whose learned state is ``module``, which ``_module_cls(**module.config)`` rebuilds."""

    _module_cls: ClassVar[Any]
    _require_counts: ClassVar[bool] = True
    # Saved as JSON and restored by ``load``, which does not call ``__init__``.
    _saved_attributes: ClassVar[tuple[str, ...]] = ("init_params_", "history_", "key_")

    _dataset: Dataset | None

    __getstate__ = pickled_state
    __copy__ = __deepcopy__ = copy_model

    def __init__(self, mdata: Data) -> None:
        arguments = getattr(mdata, self._setup_attribute(), None)
        if arguments is None:
            raise ValueError(
                f"This object has not been set up. Call {type(self).__name__}.setup_mudata on it first, not on a copy."
            )
        dataset = read_dataset(mdata, **arguments, find_controls=True, require_counts=self._require_counts)
        self._initialize(dataset.schema, dict(arguments), dataset.n_cells)
        self._adata, self._dataset, self._has_training_data = mdata, dataset, True

    def _initialize(self, schema: Schema, setup_args: dict[str, Any], n_cells: int) -> None:
        super().__init__(registry=registry_of(type(self).__name__, setup_args, schema, n_cells))
        self.schema = schema
        self.module = None
        self.init_params_: dict[str, Any] = {}
        # The key of this model's results, by which the facets of its embedding are known.
        self.key_ = type(self).__name__.lower()
        # What was read from ``adata``, whether that is the training data, and what the model says of it.
        self._dataset = None
        self._has_training_data = False
        self._projection: Projection | None = None
        self._saved_fingerprint = ""
        self._saved_reference = Reference()
        # Whether the model has been trained since the atlas of its training data was last made.
        self._summary_is_due = False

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
        exclude_features: str | Sequence[str] | None = None,
        keep_features: str | Sequence[str] | None = None,
        drop_empty: bool = True,
    ) -> None:
        """Say how a MuData or AnnData is to be read when a model is built on it. No key is added to it.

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
        exclude_features
            Names, or patterns such as ``"MT-*"``, of features that are not to shape the result. Sample tags and
            isotype controls are left out in any case. All are still imputed.
        keep_features
            Names or patterns of features that are never taken for a tag or control, or for not measured in a batch.
        drop_empty
            Whether barcodes that look like empty droplets are left out, and get no cluster.
        """
        arguments: dict[str, Any] = {
            "modalities": dict(modalities) if isinstance(modalities, Mapping) else _optional_list(modalities),
            "layer": dict(layer) if isinstance(layer, Mapping) else layer,
            "batch_key": batch_key,
            "categorical_covariate_keys": _optional_list(categorical_covariate_keys),
            "continuous_covariate_keys": _optional_list(continuous_covariate_keys),
            "exclude_features": _optional_list(exclude_features),
            "keep_features": _optional_list(keep_features),
            "drop_empty": bool(drop_empty),
        }
        # Building the model reads all the values, and logs what it finds.
        with muted():
            locate(mdata, modalities=modalities, layer=layer, require_counts=cls._require_counts)
        for keys in (batch_key, categorical_covariate_keys, continuous_covariate_keys):
            for key in as_list(keys):
                obs_column(mdata, key)
        setattr(mdata, cls._setup_attribute(), arguments)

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
        if self.is_trained_:
            self.fit_imputation()
        fingerprint, dataset = self._fingerprint(), read_query(data, self.schema)
        self._summary()
        self._adata, self._dataset, self._projection, self._saved_fingerprint = data, dataset, None, fingerprint
        self._has_training_data = dataset.fingerprint == fingerprint

    @property
    def dataset(self) -> Dataset:
        """The checked and aligned counts of :attr:`adata`, as they were when the model was built or loaded."""
        if self._dataset is None:
            raise ValueError("This model was loaded without data. Pass the cells as `mdata`, here or to `load`.")
        return self._dataset

    @property
    @abstractmethod
    def modality_weights(self) -> dict[str, float]:
        """Each modality's share of the signal."""

    def get_latent_representation(
        self,
        mdata: Data | None = None,
        indices: Sequence[int] | np.ndarray | None = None,
        *,
        adata: Data | None = None,
        batch_size: int | None = None,
        modalities: Modalities = None,
        layer: Layer = None,
        batch_key: str | None = None,
    ) -> np.ndarray:
        """Embed the model's own cells or new ones.

        Parameters
        ----------
        mdata, adata
            Two names for new cells, which may have features in another order or missing, unseen batches, or fewer
            modalities.
        indices
            The positions of the cells to give, or a mask. By default all.
        batch_size
            The most cells that are worked on at once. It bounds the memory used, and changes no result.
        modalities, layer, batch_key
            Which modalities of ``mdata`` to use, and where its counts and batches are, if that is not evident.

        Returns
        -------
        A float32 array with a row for each of ``mdata.obs_names``, or for each of ``indices``.
        """
        self._require_trained()
        if batch_size is not None:
            check_count("batch_size", batch_size)
        dataset = self.read(_either(mdata, adata), modalities=modalities, layer=layer, batch_key=batch_key)
        rows = pd.RangeIndex(len(dataset.user_names))[slice(None) if indices is None else np.atleast_1d(indices)]
        return dataset.to_user_order(self.project(dataset, batch_size).embedding)[rows]

    def predict(
        self,
        mdata: Data | None = None,
        *,
        labels: str | Sequence[str] | None = None,
        n_neighbors: int | None = None,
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
            If given, this many reference cells vote on a facet or annotation, as in :func:`mufacet.tl.transfer_labels`.
        modalities, layer, batch_key
            Which modalities of ``mdata`` to use, and where its counts and batches are, if that is not evident.

        Returns
        -------
        A table indexed by ``mdata.obs_names``. It has a categorical column for the clusters (``"scmcs"`` or
        ``"scmnmf"``), each facet and each annotation, and after each a ``"<column>_confidence"`` from 0 to 1.
        A cell that is evidently of no known type gets no annotation.
        """
        self._require_trained()
        check_n_neighbors(n_neighbors)
        reference = self.reference(labels)
        dataset = self.read(mdata, modalities=modalities, layer=layer, batch_key=batch_key)
        projection = self.project(dataset)
        query = projection.query or self.query(dataset)
        table = dict(zip((self.key_, _keys.confidence(self.key_)), projection.clustering(), strict=True))
        for column, voters in reference.voters.items():
            if column in reference.facet_columns:
                found = query.facet(voters, projection.embedding, n_neighbors)
            else:
                found = query.label(voters, n_neighbors)
            table[column], table[_keys.confidence(column)] = found.labels, found.confidence
        return pd.DataFrame(table, index=dataset.user_names)

    def get_imputed(
        self,
        modality: str,
        *,
        mdata: Data | None = None,
        features: str | Sequence[str] | None = None,
        library_size: float | None = None,
        transform_batch: Batches = None,
        remove_background: bool = False,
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
        transform_batch
            A batch of the training data. The estimate is then as if every cell were of that batch, or the mean over a
            list of them. Add ``library_size`` to even out depth as well.
        remove_background
            Whether to give antibody counts less their ambient and unspecific part, which is taken off after scaling.
        modalities, layer, batch_key
            Which modalities of ``mdata`` to use, and where its counts and batches are, if that is not evident.

        Returns
        -------
        Cells by features: expected counts for RNA and ADT, and the probability of a fragment for ATAC.
        """
        self._require_trained()
        dataset = self.read(mdata, modalities=modalities, layer=layer, batch_key=batch_key)
        name = dataset.resolve(modality)
        check_estimates(dataset, [name], library_size, remove_background)
        columns = table_columns(dataset, name, features)
        estimate = self.estimator(
            dataset, library_size=library_size, transform_batch=transform_batch, remove_background=remove_background
        )
        return estimate_table(dataset, dataset.var_names[name][columns], partial(estimate, name, columns))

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
        save_model(self, self.reference(labels), folder, self.adata if save_anndata else None)

    @classmethod
    def load(
        cls,
        dir_path: str | os.PathLike[str],
        adata: Data | None = None,
        accelerator: str = "auto",
        device: int | str = "auto",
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
        device
            The number of a GPU, or a name such as ``"cuda:1"`` or ``"cpu"``.
        prefix
            The prefix given to :meth:`save`.
        """
        target = resolve_device(accelerator, device)
        model = load_model(cls, ModelFolder(dir_path, prefix), _either(mdata, adata))
        model.to_device(target)
        return model

    def read(
        self,
        mdata: Data | None = None,
        *,
        modalities: Modalities = None,
        layer: Layer = None,
        batch_key: str | None = None,
        copy: bool = False,
    ) -> Dataset:
        """Check an object as it is now and align it to the model; with none, give the model's own cells.

        This, :meth:`project`, :meth:`estimator` and :meth:`reference` are the steps that the other methods and the
        ``tl`` functions are made of. A data set that is to outlive a change to the object needs a ``copy``.
        """
        if mdata is not None and mdata is not self._adata:
            return read_query(mdata, self.schema, modalities=modalities, layer=layer, batch_key=batch_key, copy=copy)
        own, data = self.dataset, self._adata
        if mdata is None and (modalities, layer, batch_key) == (None, None, None) and own.covers(data.obs_names):
            return own.within(data)
        # What there is to say about this object was logged when the model first read it.
        with muted():
            return read_query(
                data, self.schema, modalities=modalities, layer=layer, batch_key=batch_key, copy=copy, earlier=own
            )

    def project(self, dataset: Dataset, chunk_size: int | None = None) -> Projection:
        """Embed and cluster what :meth:`read` gave. The model's own cells, unchanged, always get the same result."""
        self._require_trained()
        if self._dataset is None or not (dataset is self._dataset or dataset.has_same_cells(self._dataset)):
            projection = self.query(dataset).project(chunk_size)
            if projection.findings is not None:
                warn_of_query(projection.findings, self.schema.design.levels)
            return projection
        if self._projection is None:
            self._projection = replace(self.query(self._dataset).project(chunk_size), query=None)
        return replace(self._projection, dataset=dataset)

    def query(self, dataset: Dataset) -> Query:
        """Give what compares the result of :meth:`read` with the training data, and labels it."""
        return Query(self, dataset)

    @computing()
    def fit_imputation(self) -> None:
        """Solve for the decoders' output layers, unless that has been done. Estimating and saving do it when needed."""
        self._require_trained()
        imputer = self.module.imputer
        if not len(imputer.pending_rows):
            return
        (joint, embed), cells = (
            self._decoder_input(self.dataset),
            self.dataset.read(imputer.pending_rows.numpy(force=True)),
        )
        imputer.fit(joint, cells, int(self.init_params_["random_state"]))
        for name, background in zip(imputer.antibodies, imputer.backgrounds, strict=True):
            Estimator(imputer, joint, self.dataset, embed, is_query=False).fit_background(name, background)
        imputer.forget_pending()

    def estimator(
        self,
        dataset: Dataset,
        *,
        library_size: float | None = None,
        transform_batch: Batches = None,
        remove_background: bool = False,
    ) -> Estimator:
        """Give a function that estimates any features in any rows of what :meth:`read` gave."""
        self.fit_imputation()
        imputer, (joint, embed) = self.module.imputer, self._decoder_input(dataset)
        is_query = not (self._has_training_data and dataset.has_same_cells(self.dataset))
        batches = batch_codes(transform_batch, self.schema, imputer)
        return Estimator(imputer, joint, dataset, embed, is_query, library_size, batches, bool(remove_background))

    def reference(self, labels: str | Sequence[str] | None = None, *, mdata: Data | None = None) -> Reference:
        """Give the cells that vote on the facets and on ``labels``: the training data's, or those of ``mdata``."""
        reference, wanted = self._summary(), as_list(labels)
        if mdata is not None:
            source = Source(self, self.query(self.read(mdata)).survey.dataset)
            return Reference(atlas=reference.atlas).gathered(mdata, source, wanted, None)
        if self._has_training_data:
            data = self._adata
            live = [c for c in wanted if c not in reference.voters or find_obs_column(data, c) is not None]
            use_rep = _keys.embedding(self.key_)
            if live or facet_keys(data, use_rep):
                reference = reference.gathered(data, Source(self, self.dataset.within(data)), live, use_rep)
        if missing := [column for column in wanted if column not in reference.voters]:
            raise KeyError(
                f"This model was loaded without its training data, and holds no labels {listing(missing)} (it has "
                f"{listing(reference.voters)}). Save it with labels={missing!r}, or pass the training data to `load`."
            )
        return reference if labels is None else reference.only(wanted)

    def has_facets_in(self, mdata: Data) -> bool:
        """Tell whether an object is the training data, and holds facets that were found in this model's embedding."""
        use_rep = _keys.embedding(self.key_)
        if mdata is not self._adata or not self._has_training_data or not facet_keys(mdata, use_rep):
            return False
        return holds_embedding(mdata, use_rep, Source(self, self.dataset.within(mdata)))

    @abstractmethod
    def _project(self, dataset: Dataset, chunk_size: int | None) -> Projection:
        """Embed and cluster any cells, at most ``chunk_size`` at a time."""

    @abstractmethod
    def _decoder_input(self, dataset: Dataset) -> tuple[JointSpace, Callable[[Chunk], Tensor]]:
        """Give the joint space as adapted to a data set, and what the decoders read of a chunk of it."""

    @property
    @abstractmethod
    def _joint(self) -> JointSpace:
        """The joint space of the training data."""

    def _encode(self, cells: Chunk, drift: dict[str, np.ndarray]) -> Tensor:
        """Give cells by modalities by joint columns: each modality's scores, with what it predicts of the others'."""
        return linear_encodings(self._joint, cells)

    @classmethod
    def _setup_attribute(cls) -> str:
        """Name the attribute of a user's object that holds the arguments of :meth:`setup_mudata`."""
        return f"_mufacet_{cls.__name__.lower()}_setup"

    def _begin_training(self) -> Dataset:
        """Give the training data, and forget the voters that were embedded by earlier weights."""
        if not self._has_training_data:
            raise ValueError(
                "This model was loaded without its training data, so it can map cells but not train. "
                f"To train on other data, call {type(self).__name__}.setup_mudata and build a new model."
            )
        self._saved_reference, self._summary_is_due = Reference(), True
        return self.dataset

    def _summary(self) -> Reference:
        """Give the stored voters with the atlas, which is made on first use so that a fit pays nothing for it."""
        if self._summary_is_due and self.is_trained_:
            self._saved_reference, self._summary_is_due = summarize(self), False
        return self._saved_reference

    def _project_rows(self, dataset: Dataset, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        """Give the embedding, clusters and their number at some ascending rows of cells that are taken as they are."""
        if dataset is self._dataset and self._projection is not None:
            return self._projection.embedding[rows], self._projection.clusters[rows], self._projection.n_clusters
        found = self._project(dataset.subset(rows), None)
        return found.embedding, found.clusters, found.n_clusters

    def _is_training_data(self, dataset: Dataset) -> bool:
        if self._has_training_data:
            return dataset is self._dataset or dataset.has_same_cells(self.dataset)
        return dataset.fingerprint == self._fingerprint()

    def _fingerprint(self) -> str:
        return self._saved_fingerprint or self.dataset.fingerprint


def check_model(model: object, cls: type[MultiomeModel] = MultiomeModel) -> None:  # type: ignore[type-abstract]
    """Refuse a ``model=`` argument that cannot map cells."""
    if not isinstance(model, cls):
        expected = "SCMCS or SCMNMF" if cls is MultiomeModel else cls.__name__
        raise TypeError(
            f"`model` must be a trained {expected}, not a {type(model).__name__}. Open a saved one with `load`."
        )
    model._require_trained()


def check_n_neighbors(n_neighbors: int | None) -> None:
    """Refuse a number of voters that is not a positive integer."""
    if n_neighbors is not None and (not isinstance(n_neighbors, int | np.integer) or n_neighbors < 1):
        raise ValueError(f"n_neighbors must be a positive integer, not {n_neighbors!r}.")


def _optional_list(names: str | Sequence[str] | None) -> list[str] | None:
    return None if names is None else as_list(names)


def _either(mdata: Data | None, adata: Data | None) -> Data | None:
    if adata is not None and mdata is not None:
        raise TypeError("`adata` and `mdata` are two names for one argument. Pass one.")
    return adata if mdata is None else mdata
