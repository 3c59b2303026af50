"""The scMCs model class."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict, fields
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mufacet._checks import check_count
from mufacet._cluster.clustering import check_n_clusters
from mufacet._data.chunk import Chunk
from mufacet._data.dataset import Dataset
from mufacet._data.lookup import Data
from mufacet._embedding.findings import batch_findings, warn_of_batches
from mufacet._embedding.joint import JointSpace
from mufacet._embedding.sampling import fit_sample
from mufacet._mapping.survey import drift_of
from mufacet._model.base import MultiomeModel
from mufacet._model.options import defaults_of
from mufacet._model.projection import Projection
from mufacet._model.seed import DEFAULT_SEED, resolve_seed
from mufacet._model.weights import by_modality, modality_shares
from mufacet._runtime.devices import computing, resolve_device
from mufacet._runtime.progress import counted, progress, report
from mufacet._scmcs.module import SCMCSModule
from mufacet._scmcs.objective import Objective
from mufacet._scmcs.options import NetworkOptions
from mufacet._scmcs.restoration import restorations
from mufacet._scmcs.trainer import check_trainer_options
from mufacet._scmcs.training_plan import TrainingOptions, TrainingPlan

MIN_CELLS = 10


class SCMCS(MultiomeModel):
    """scMCs (Ren et al., 2023): one embedding of one to three of RNA, ATAC and protein, with clusters and imputation.

    Parameters
    ----------
    mdata
        An object given to :meth:`setup_mudata`.
    n_clusters
        The number of clusters. By default as many as the real splits of the tree give.
    n_latent, n_hidden
        The widths of the embedding and of the hidden layers. The first is by default 40, and more for very many
        cell types.
    modality_weights
        Each modality's share of the embedding at the start. By default it follows the signal that each holds.
    individual_weights
        The paper's lambdas: how much of each modality's own embedding enters the sum.
    likelihood_weights
        The weight of each modality's likelihood in the loss; the paper's first alpha is that of ATAC.
    discriminator_weight, contrastive_weight
        The weights of these losses, which need two modalities; 0 switches one off.
    count_encoders
        Whether the encoders read the counts, and learn to undo what another study, depth or panel does to them.
        Without, they read only the principal components.
    attention
        Whether cells attend to other cells.
    count_likelihoods
        Whether to train with the ZINB, Bernoulli and negative binomial likelihoods, or else with squared error.
    random_state
        The seed. It is ``scvi.settings.seed`` if that is set and this is not given. One seed gives one result on
        the same device and number of threads.

    Examples
    --------
    >>> import mufacet as mf
    >>> mdata = mf.datasets.simulate(200, n_genes=100, n_peaks=200)
    >>> mf.SCMCS.setup_mudata(mdata)
    >>> model = mf.SCMCS(mdata, n_clusters=4)
    >>> model.train(max_epochs=5, progress_bar=False)
    >>> model.get_latent_representation().shape, model.get_imputed("adt").shape
    ((200, 40), (200, 20))
    """

    history_: dict[str, pd.DataFrame]
    is_trained_: bool
    _module_cls = SCMCSModule
    _saved_attributes = (*MultiomeModel._saved_attributes, "train_params_")

    def __init__(
        self,
        mdata: Data,
        *,
        n_clusters: int | None = None,
        n_latent: int | None = None,
        n_hidden: int = 64,
        modality_weights: Mapping[str, float] | None = None,
        individual_weights: float | Mapping[str, float] = 1.0,
        likelihood_weights: float | Mapping[str, float] = 1.0,
        discriminator_weight: float = 1.0,
        contrastive_weight: float = 0.01,
        count_encoders: bool = True,
        attention: bool = True,
        count_likelihoods: bool = True,
        random_state: int = DEFAULT_SEED,
    ) -> None:
        super().__init__(mdata)
        dataset = self.dataset
        if dataset.n_cells < MIN_CELLS:
            raise ValueError(f"Only {dataset.n_cells} cells have counts, and a model needs at least {MIN_CELLS}.")
        check_n_clusters(n_clusters, dataset.n_cells)
        random_state = resolve_seed(random_state)
        check_count("random_state", random_state, 0, 2**32 - 1)
        settings = NetworkOptions(
            NetworkOptions.n_latent if n_latent is None else n_latent,
            n_hidden,
            bool(count_encoders),
            bool(attention),
            discriminator_weight,
            contrastive_weight,
            bool(count_likelihoods),
            by_modality("individual_weights", individual_weights, dataset),
            by_modality("likelihood_weights", likelihood_weights, dataset),
            modality_shares(modality_weights, dataset),
        )
        self.init_params_ = {"n_clusters": n_clusters, **asdict(settings), "random_state": int(random_state)}
        self.init_params_["n_latent"] = n_latent
        self._model_summary_string = (
            f"n_latent: {n_latent or 'from the data'}, n_clusters: {n_clusters or 'from the data'}"
        )

    def _initialize(self, *args: Any, **kwargs: Any) -> None:
        super()._initialize(*args, **kwargs)
        self.train_params_: dict[str, Any] = {}

    @computing()
    def train(
        self,
        max_epochs: int | None = None,
        *,
        batch_size: int | None = None,
        lr: float = 1e-3,
        sample_size: int | None = None,
        accelerator: str = "auto",
        devices: int | list[int] | str = 1,
        progress_bar: bool = True,
        keep_on_interrupt: bool = True,
        **trainer_kwargs: Any,
    ) -> None:
        """Train the network, and cluster its embedding. A second call trains further.

        Parameters
        ----------
        max_epochs
            Passes over the cells. By default training ends when the loss on held-out cells has levelled off, after
            150 to 225 steps and at least one pass.
        batch_size
            Cells a step: by default 256, and 2,048 on a CUDA device.
        lr
            The peak learning rate of the encoders.
        sample_size
            The most cells that are held at once: by default 20,000, or fewer if they have more than 75 million non-zero
            counts. The components, clusters and imputation are fitted to them, while the network trains on all cells.
        accelerator
            ``"auto"``, ``"cpu"``, ``"gpu"``, ``"cuda"`` or ``"mps"``.
        devices
            How many devices Lightning uses, or which.
        progress_bar
            Whether to show progress.
        keep_on_interrupt
            Whether an interrupt during the epochs ends them early and leaves a usable model, or else is raised.
        **trainer_kwargs
            For Lightning's trainer: ``strategy``, ``num_nodes``, ``callbacks``, ``logger``, ``max_time``,
            ``min_epochs``, and ``early_stopping`` with its options, on ``"train_loss"`` or ``"validation_loss"``. Its
            batch is a shard of up to ``sample_size`` cells. Options of steps, validation, checkpoints and precision are
            refused.
        """
        check_trainer_options("SCMCS.train", trainer_kwargs, defaults_of(SCMCS.train))
        dataset, device = self._begin_training(), resolve_device(accelerator)
        if device.type == "cuda":
            # A launcher gives each process its number on the machine.
            local_rank = int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", 0))) if devices != 1 else 0
            device = torch.device("cuda", devices[local_rank] if isinstance(devices, list) else local_rank)
        schedule = TrainingOptions.of(dataset, device, max_epochs, batch_size, lr, sample_size)
        with progress("scMCs", progress_bar):
            self._fit(dataset, schedule, device, keep_on_interrupt, {"devices": devices, **trainer_kwargs})
        if self.train_params_["interrupted"]:
            message = f"Training was interrupted after {self.train_params_['n_epochs']} epochs; the model is usable."
            warnings.warn(message, stacklevel=3)

    def _fit(
        self,
        dataset: Dataset,
        schedule: TrainingOptions,
        device: torch.device,
        keep_on_interrupt: bool,
        options: dict[str, Any],
    ) -> None:
        seed = self.init_params_["random_state"]
        report("components")
        cells = fit_sample(dataset, schedule.sample_size, seed, device)
        check_n_clusters(self.init_params_["n_clusters"], len(cells))
        with _seeded(seed, device):
            module, scores, points = self._starting_point(cells, device)
            n_steps = schedule.n_epochs(dataset.n_cells) * schedule.steps_per_epoch(dataset.n_cells)
            objective = Objective(module, cells, points, restorations(module, cells, scores, n_steps, seed))
            plan = TrainingPlan(objective, module.joint, dataset, (cells, points), schedule, seed)
            trainer = plan.fit(points.device, **options)
        if trainer.interrupted and not keep_on_interrupt:
            raise KeyboardInterrupt
        report("clustering")
        placed = module.joint.place(module.scores(cells, drift_of(dataset, cells.index)), cells)
        points = placed.points
        module.fix_bank(points, schedule.batch_size, seed)
        embedding = module.embed(points)
        if not embedding.isfinite().all():
            raise FloatingPointError(f"Training diverged at lr={schedule.lr}. Use a smaller learning rate.")
        module.clusters.fit(embedding, self.init_params_["n_clusters"], seed)
        hidden = [decoder.hidden for decoder in plan.objective.decoders]
        module.imputer.defer(cells.index, points, module.embed_signal(points), hidden)

        history = plan.history()
        if self.is_trained_:
            history = pd.concat([pd.concat(self.history_.values(), axis=1), history], ignore_index=True)
        self.history_ = {name: column.to_frame() for name, column in history.rename_axis("epoch").items()}
        self.train_params_ = {**asdict(schedule), "n_epochs": len(history), "interrupted": trainer.interrupted}
        self.module, self.is_trained_ = module, True
        self._projection = None
        if len(cells) == dataset.n_cells:
            self._projection = self._clustered(
                dataset, module.joint, embedding.numpy(force=True), placed.weights.numpy(force=True)
            )

    @property
    def n_clusters(self) -> int:
        """The number of clusters."""
        self._require_trained()
        return self.module.clusters.n_clusters

    @property
    def modality_weights(self) -> dict[str, float]:
        """Each modality's share of the variance that the encoders are given."""
        self._require_trained()
        return self.module.joint.modality_weights()

    def _starting_point(self, cells: Chunk, device: torch.device) -> tuple[SCMCSModule, list[Tensor], Tensor]:
        """Give a module to train, which no earlier result refers to, and the cells' linear scores and positions."""
        if self.is_trained_:
            module = deepcopy(self.module).to(device)
            scores = module.joint.scores(cells)
            return module, scores, module.joint.place(scores, cells).points
        settings = {field.name: self.init_params_[field.name] for field in fields(NetworkOptions)}
        joint = JointSpace(self.dataset.kinds).to(device)
        seed = self.init_params_["random_state"]
        scores = joint.fit_scores(cells, seed)
        settings["n_latent"] = settings["n_latent"] or max(NetworkOptions.n_latent, *joint.widths)
        self.init_params_["n_latent"] = settings["n_latent"]
        placed = joint.fit_placement(scores, cells, seed, settings["modality_weights"])
        warn_of_batches(batch_findings(joint, self.dataset.levels))
        module = SCMCSModule(self.dataset.kinds, joint.widths, settings).to(device)
        module.joint = joint
        module.fusion.start_from(placed.points)
        for encoder, pca in zip(module.encoders, joint.pcas.values(), strict=False):
            encoder.start_from(pca, joint.weights)
        return module, scores, placed.points

    def _joint_for(self, dataset: Dataset) -> JointSpace:
        if not dataset.has_unseen_levels:
            return self.module.joint
        cells = dataset.sample(self.train_params_["sample_size"], seed=0)
        return self.module.joint.adapted(cells, self._scores(dataset, cells))

    @property
    def _joint(self) -> JointSpace:
        return self.module.joint

    def _encode(self, cells: Chunk, drift: dict[str, np.ndarray]) -> Tensor:
        return self.module.encode(cells, drift) if self.module.encoders else super()._encode(cells, drift)

    def _scores(self, dataset: Dataset, cells: Chunk) -> list[Tensor]:
        return self.module.scores(cells, drift_of(dataset, cells.index))

    @computing()
    def _project(self, dataset: Dataset, chunk_size: int | None) -> Projection:
        joint = self._joint_for(dataset)
        embedding = np.empty((dataset.n_cells, self.module.settings.n_latent), np.float32)
        weights = np.empty((dataset.n_cells, len(joint.names)), np.float32)
        for cells in counted(dataset.chunks(chunk_size or self.train_params_["sample_size"] // 2), dataset.n_cells):
            placed = joint.place(self._scores(dataset, cells), cells)
            embedding[cells.index] = self.module.embed(placed.points).numpy(force=True)
            weights[cells.index] = placed.weights.numpy(force=True)
        return self._clustered(dataset, joint, embedding, weights)

    def _clustered(self, dataset: Dataset, joint: JointSpace, embedding: np.ndarray, weights: np.ndarray) -> Projection:
        leaves, clusters, confidence = self.module.clusters.assign(torch.from_numpy(embedding))
        findings = batch_findings(joint, dataset.levels)
        return Projection(
            dataset, embedding, clusters, confidence, self.n_clusters, leaves=leaves, weights=weights, findings=findings
        )

    def _decoder_input(self, dataset: Dataset) -> tuple[JointSpace, Callable[[Chunk], Tensor]]:
        adapted = self.query(dataset).survey.dataset
        module, joint = self.module, self._joint_for(adapted)
        # All modalities are estimated from this embedding, which is NaN until a cell is first asked for.
        signal = np.full((dataset.n_cells, module.settings.n_latent), np.nan, np.float32)

        def embed(cells: Chunk) -> Tensor:
            rows = cells.index
            if np.isnan(signal[rows]).any():
                seen = cells if adapted is dataset else adapted.read(rows)
                placed = joint.place(self._scores(adapted, seen), seen)
                signal[rows] = module.embed_signal(placed.points).numpy(force=True)
            return joint.weights.new_tensor(signal[rows])

        return joint if adapted is dataset else self._joint_for(dataset), embed


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's generators for a while, and then give the user's state back."""
    on_host = device.type == "cpu"
    with torch.random.fork_rng(
        [] if on_host else range(torch.accelerator.device_count()), device_type="cuda" if on_host else device.type
    ):
        (torch.default_generator.manual_seed if on_host else torch.manual_seed)(seed)
        yield
