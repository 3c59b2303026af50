"""The SCMNMF model: joint non-negative factors and clusters of one or more modalities."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from mufacet._data.chunk import Chunk
from mufacet._data.counts import Layer
from mufacet._data.dataset import Dataset
from mufacet._data.lookup import Data
from mufacet._data.sources import Modalities
from mufacet._embedding.findings import batch_findings, warn_of_batches
from mufacet._embedding.joint import JointSpace
from mufacet._model.base import MultiomeModel
from mufacet._model.projection import Projection
from mufacet._model.seed import DEFAULT_SEED, resolve_seed
from mufacet._model.weights import by_modality, modality_shares
from mufacet._runtime.devices import computing, resolve_device
from mufacet._runtime.progress import progress
from mufacet._scmnmf import streaming, training
from mufacet._scmnmf.module import Factorization
from mufacet._scmnmf.options import ObjectiveOptions, SolverOptions
from mufacet._scmnmf.preparation import Preparation
from mufacet._scmnmf.processes import Processes
from mufacet._scmnmf.results import factor_names


class SCMNMF(MultiomeModel):
    """Joint non-negative factors and clusters of paired modalities (scMNMF; Qiu et al., 2024).

    Minimises ``|X - W H|^2 + lambda |H|_1 + mu |W|_1 + beta |W - B F|^2 + alpha tr(B' L B)`` over the scores W,
    the loadings H, the memberships B and the cluster profiles F. Each penalty can be set to zero.

    Parameters
    ----------
    mdata
        Counts or non-negative normalised values, registered with :meth:`setup_mudata`.
    n_clusters
        The number of clusters. By default as many as the real splits of the tree give.
    n_factors
        The number of factors: by default 25, fewer for few features, and more for very many cell types.
        :func:`mufacet.tl.select_rank` helps to choose it.
    modality_weights
        Each modality's share of the signal, in any unit. By default the shares follow how far each one's
        components stand out from its noise.
    loading_sparsity
        Sets lambda, for all modalities or for each: loadings within this many standard errors of zero become zero.
    score_sparsity
        Sets mu, in the same way for the scores.
    cluster_weight
        Beta: how strongly a cell's scores and the profile of its clusters pull on each other.
    graph_weight
        Alpha: how strongly neighbouring cells share memberships.
    n_neighbors
        The number of neighbours of a cell in the graph.
    random_state
        The seed of the first clustering, the sample and any restarts.
        It is ``scvi.settings.seed`` if that is set and this is not given.

    Examples
    --------
    >>> import mufacet as mf
    >>> mdata = mf.datasets.simulate(200, n_genes=100, n_peaks=200)
    >>> mf.SCMNMF.setup_mudata(mdata)
    >>> model = mf.SCMNMF(mdata, n_clusters=4, n_factors=6)
    >>> model.train()
    >>> model.get_latent_representation().shape, model.get_loadings("rna").shape
    ((200, 6), (100, 6))
    """

    _module_cls = Factorization
    _require_counts = False
    _saved_attributes = (*MultiomeModel._saved_attributes, "train_params_", "pass_history_")

    def __init__(
        self,
        mdata: Data,
        *,
        n_clusters: int | None = None,
        n_factors: int | None = None,
        modality_weights: Mapping[str, float] | None = None,
        loading_sparsity: float | Mapping[str, float] = 0.1,
        score_sparsity: float = 0.1,
        cluster_weight: float = 0.5,
        graph_weight: float = 0.5,
        n_neighbors: int = 15,
        random_state: int = DEFAULT_SEED,
    ) -> None:
        super().__init__(mdata)
        options = ObjectiveOptions(
            n_clusters=n_clusters,
            n_factors=n_factors,
            modality_weights=modality_shares(modality_weights, self.dataset),
            loading_sparsity=by_modality("loading_sparsity", loading_sparsity, self.dataset),
            score_sparsity=score_sparsity,
            cluster_weight=cluster_weight,
            graph_weight=graph_weight,
            n_neighbors=n_neighbors,
            random_state=resolve_seed(random_state),
        )
        options.check_fits(self.dataset, self.dataset.n_cells)
        self.init_params_ = asdict(options)
        self._model_summary_string = (
            f"n_factors: {n_factors or 'from the data'}, n_clusters: {n_clusters or 'from the data'}"
        )

    def _initialize(self, *args: Any, **kwargs: Any) -> None:
        super()._initialize(*args, **kwargs)
        self.train_params_: dict[str, Any] = {}
        self.pass_history_: pd.DataFrame | None = None

    @computing()
    def train(
        self,
        *,
        max_iter: int = 500,
        tol: float = 1e-5,
        n_restarts: int = 1,
        sample_size: int | None = None,
        n_passes: int = 1,
        accelerator: str = "auto",
        distributed: bool = False,
        progress_bar: bool = True,
        keep_on_interrupt: bool = True,
    ) -> None:
        """Fit the model from the start.

        Parameters
        ----------
        max_iter
            The most sweeps over all variables.
        tol
            Stop when the objective falls by less than this share of itself a sweep.
        n_restarts
            Above 1, start from the consensus of this many factorisations from random starts, and report
            each factor's :attr:`factor_stability`. Otherwise the start is deterministic.
        sample_size
            The most cells that are held in memory and joined to each other in the graph: by default 20,000, or fewer
            if they have more than 75 million non-zero counts. Further cells are streamed, and joined to these.
        n_passes
            Where cells are streamed, the number of passes over all of them that refine H and F.
        accelerator
            ``"auto"``, ``"cpu"``, ``"gpu"``, ``"cuda"`` or ``"mps"``.
        distributed
            Share the streamed cells among the processes of the default ``torch.distributed`` group. Every process
            makes this call on the same data, and ends with the same model.
        progress_bar
            Whether to show progress.
        keep_on_interrupt
            Whether an interrupt after the first sweep leaves a usable model, or else is raised.
        """
        dataset, device = self._begin_training(), resolve_device(accelerator)
        options = ObjectiveOptions(**self.init_params_)
        schedule = SolverOptions(max_iter, tol, n_restarts, dataset.sample_size(sample_size), n_passes)
        options.check_fits(dataset, min(schedule.sample_size, dataset.n_cells))
        params = asdict(schedule)
        processes = Processes.joined((dataset.fingerprint, self.init_params_, params)) if distributed else Processes()
        module = Factorization(dataset.kinds, dataset.is_counts, options.n_neighbors).to(device)
        with progress("scMNMF", progress_bar and processes.rank == 0):
            report = training.train(module, dataset, options, schedule, processes, keep_on_interrupt)

        self.module, self.train_params_ = module, params
        self.init_params_["n_factors"] = len(module.loadings)
        self.history_ = {name: column.to_frame() for name, column in pd.DataFrame(report.sweeps).items()}
        self.pass_history_ = pd.DataFrame(report.passes) if report.passes else None
        self._projection = None if report.fitted is None else _projection(dataset, module.preparation, *report.fitted)
        self.is_trained_ = True
        warn_of_batches(batch_findings(module.preparation.joint, dataset.levels))

    @property
    def n_clusters(self) -> int:
        """The number of clusters."""
        self._require_trained()
        return len(self.module.profiles)

    @property
    def modality_weights(self) -> dict[str, float]:
        """Each modality's share of the signal that was factorised."""
        self._require_trained()
        return self.module.preparation.joint.modality_weights()

    @property
    def variance_explained(self) -> pd.DataFrame:
        """Factors by modalities: shares of variance, whose columns sum to each modality's R squared."""
        self._require_trained()
        return self._by_factor(self.module.variance_explained.T, self.module.names).T

    @property
    def factor_stability(self) -> pd.Series | None:
        """Each factor's mean correlation with its match in the restarts, or ``None`` where there were none."""
        self._require_trained()
        stability = self.module.stability
        return self._by_factor(stability[None], ["stability"]).iloc[0] if len(stability) else None

    @property
    def cluster_profiles(self) -> pd.DataFrame:
        """F: the scores of each cluster's ideal cell."""
        self._require_trained()
        return self._by_factor(self.module.profiles, self._cluster_names())

    def get_loadings(self, modality: str) -> pd.DataFrame:
        """Give a modality's H as features by factors, with zeros for the features that were not selected."""
        self._require_trained()
        name, kept = self.schema.resolve(modality), self.module.preparation.features
        parts = dict(zip(kept, self.module.loadings.split([len(each) for each in kept.values()], dim=1), strict=True))
        names = self.schema.var_names[name]
        return self._by_factor(
            parts[name].new_zeros(len(names), len(parts[name])).index_copy_(0, kept[name], parts[name].T), names
        )

    def get_membership(
        self,
        mdata: Data | None = None,
        *,
        modalities: Modalities = None,
        layer: Layer = None,
        batch_key: str | None = None,
    ) -> pd.DataFrame:
        """Give B, cells by clusters, for the cells that :meth:`get_latent_representation` takes. Rows sum to one."""
        self._require_trained()
        projection = self.project(self.read(mdata, modalities=modalities, layer=layer, batch_key=batch_key))
        return pd.DataFrame(projection.memberships(), projection.dataset.user_names, self._cluster_names())

    def _decoder_input(self, dataset: Dataset) -> tuple[JointSpace, Callable[[Chunk], Tensor]]:
        scores, like = self.project(dataset).embedding, self.module.loadings
        return self._preparation_for(dataset).joint, lambda cells: like.new_tensor(scores[cells.index])

    @computing()
    def _project(self, dataset: Dataset, chunk_size: int | None) -> Projection:
        preparation = self._preparation_for(dataset)
        solved = streaming.embed(self.module, preparation, dataset, Processes(), chunk_size)
        return _projection(dataset, preparation, *solved, self.module.leaves(*solved))

    @property
    def _joint(self) -> JointSpace:
        return self.module.preparation.joint

    def _preparation_for(self, dataset: Dataset) -> Preparation:
        if not dataset.has_unseen_levels:
            return self.module.preparation
        return self.module.preparation.adapted(dataset.sample(self.train_params_["sample_size"], seed=0))

    def _cluster_names(self) -> list[str]:
        return [str(cluster) for cluster in range(self.n_clusters)]

    def _by_factor(self, values: Tensor, index: Any) -> pd.DataFrame:
        return pd.DataFrame(values.numpy(force=True), index=index, columns=factor_names(values.shape[1]), copy=True)


def _projection(
    dataset: Dataset, preparation: Preparation, scores: Tensor, membership: Tensor, leaves: np.ndarray | None
) -> Projection:
    """Wrap W and B. A cell's cluster is its largest membership."""
    confidence, clusters = (part.numpy() for part in membership.max(1))
    return Projection(
        dataset,
        scores.numpy(),
        clusters,
        confidence.clip(max=1),
        membership.shape[1],
        membership.numpy(),
        leaves=leaves,
        findings=batch_findings(preparation.joint, dataset.levels),
    )
