"""Training: the whole objective on a sample that fits in memory, then passes over any further cells."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice

import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor
from torch.nn.functional import one_hot

from mufacet._data.dataset import Dataset
from mufacet._embedding.sampling import fit_sample
from mufacet._linalg.kmeans import group_means
from mufacet._linalg.neighbors import neighbor_graph
from mufacet._runtime import progress
from mufacet._runtime.log import logger
from mufacet._scmnmf import streaming
from mufacet._scmnmf.blocks import ScoreBlock
from mufacet._scmnmf.graph import Graph, choose_anchors
from mufacet._scmnmf.module import Factorization, Solution
from mufacet._scmnmf.objective import Factors
from mufacet._scmnmf.options import ObjectiveOptions, SolverOptions
from mufacet._scmnmf.processes import Processes
from mufacet._scmnmf.projection import Prior
from mufacet._scmnmf.restarts import RIDGE, agreement, consensus, restart
from mufacet._scmnmf.solver import descend
from mufacet._scmnmf.start import sketch, start_factors
from mufacet._scmnmf.variance import variance_explained

ANCHOR_SHARE = 0.5
USUAL_SWEEPS = 15


@dataclass
class Report:
    """What training leaves beside the module. ``fitted`` is W, B and the leaves of all cells, if they were reached."""

    sweeps: list[dict[str, float]] = field(default_factory=list)
    passes: list[dict[str, float]] = field(default_factory=list)
    interrupted: bool = False
    fitted: Solution | None = None


def train(
    module: Factorization,
    dataset: Dataset,
    options: ObjectiveOptions,
    schedule: SolverOptions,
    processes: Processes,
    keep: bool,
) -> Report:
    """Fit a module. With ``keep``, an interrupt after the first sweep only cuts training short."""
    report, fit = Report(), None
    # Other processes would wait for ever for one that stopped.
    keep = keep and processes.size == 1
    if processes.rank == 0:
        fit = SampleFit(module, dataset, options, schedule)
    is_sampled = dataset.n_cells > schedule.sample_size
    with _interruptible(report, keep):
        if fit:
            fit.solve(report.sweeps)
        if is_sampled:
            processes.copy_first(module)
            for _ in range(schedule.n_passes):
                progress.report("clustering")
                report.passes.append(_per_cell(streaming.refine(module, dataset, processes), dataset.n_cells))
    if fit:
        report.fitted = fit.finish()
        del fit
    processes.copy_first(module)
    report = processes.from_first(report)
    if is_sampled:
        report.fitted = None
        if not report.interrupted:
            with _interruptible(report, keep):
                report.fitted = module.numbered(*streaming.embed(module, module.preparation, dataset, processes))
    return report


@contextmanager
def _interruptible(report: Report, keep: bool) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if not (keep and report.sweeps):
            raise
        report.interrupted = True
        logger.warning("Training was interrupted after %d sweeps. The model is usable as it is.", len(report.sweeps))


class SampleFit:
    """The fit to the cells in memory, which become the module's reference. Building it finds the start."""

    def __init__(
        self, module: Factorization, dataset: Dataset, options: ObjectiveOptions, schedule: SolverOptions
    ) -> None:
        self.module, self.options, self.schedule = module, options, schedule
        seed = int(options.random_state)
        progress.report("components")
        cells = fit_sample(dataset, schedule.sample_size, seed, module.loadings.device)
        self.data, points = module.preparation.fit_transform(cells, seed, options.modality_weights)
        self.rows = cells.index
        # The counts of a streamed sample take as much memory again as the fit.
        del cells
        self.target = self.data.target
        self.n_factors = options.rank(self.target.n_cells, self.target.n_features, max(module.preparation.joint.widths))
        self.runs: list[Tensor] = []
        scores, loadings = self._start()

        points_of_w = _in_joint_units(scores.T, points)
        self.leaves, clusters, confidence = module.clusters.fit(points_of_w, options.n_clusters, seed).assign(
            points_of_w
        )
        labels = torch.as_tensor(clusters, device=points.device)
        neighbors, _ = neighbor_graph(points, min(options.n_neighbors, len(points) - 1), seed)
        self.graph = Graph(neighbors, choose_anchors(labels, neighbors, points.new_tensor(confidence), ANCHOR_SHARE))
        module.reference = points.contiguous()
        membership = one_hot(labels).to(scores)
        self.factors = Factors(scores, loadings, membership, group_means(scores.T, labels, membership.shape[1])[0])
        self._set_penalties()

    def solve(self, history: list[dict[str, float]]) -> None:
        """Descend on the whole objective, keeping the module and ``history`` at the last finished sweep."""
        module, schedule = self.module, self.schedule
        steps = descend(self.target, self.factors, module.penalties, self.graph, tol=schedule.tol)
        for factors, terms in islice(steps, schedule.max_iter):
            module.loadings, module.profiles = factors.loadings, factors.profiles
            module.reference_membership = factors.membership
            history.append(_per_cell(terms, self.target.n_cells))
            # The number of sweeps is not known ahead, so the bar only nears the end of this step.
            progress.report("training", len(history) / (len(history) + USUAL_SWEEPS))
        if len(history) == schedule.max_iter and schedule.tol > 0:
            message = f"SCMNMF was still improving after max_iter={schedule.max_iter} sweeps. Raise max_iter or tol."
            warnings.warn(message, ConvergenceWarning, stacklevel=5)

    def finish(self) -> Solution:
        """Order the factors, and give the sample's W, B and leaves as projecting it would."""
        module, prior = self.module, Prior.certain(self.module.reference_membership)
        explained = variance_explained(self.target, module.project(self.target, prior).scores, module.loadings)
        order = explained.sum(1).argsort(descending=True, stable=True)
        module.loadings, module.profiles = module.loadings[order], module.profiles[:, order].contiguous()
        module.variance_explained = explained[order]
        if self.runs:
            module.stability = agreement(module.loadings, self.runs)
        # Coordinate descent follows the order of the factors, so the scores are found again in the final one.
        factors = module.project(self.data, prior)
        scores = factors.scores.T.contiguous()
        if n_unused := int((scores.amax(0) == 0).sum()):
            logger.warning("No cell uses %d of the factors. Lower n_factors or the sparsities.", n_unused)
        module.imputer.defer(self.rows, module.reference, scores)
        # The factors have moved since the tree was grown on them.
        module.clusters.refit(scores, self.leaves, int(self.options.random_state))
        return module.numbered(scores.cpu(), factors.membership.cpu())

    def _start(self) -> tuple[Tensor, Tensor]:
        target, options, schedule = self.target, self.options, self.schedule
        sketched = sketch(self.data, self.n_factors)
        if schedule.n_restarts == 1:
            return start_factors(sketched, self.n_factors)
        for number in range(schedule.n_restarts):
            progress.report("training", number / schedule.n_restarts)
            run = restart(
                target,
                sketched,
                self.n_factors,
                options.random_state,
                number,
                tol=schedule.tol,
                max_iter=schedule.max_iter,
            )
            self.runs.append(run.loadings)
        loadings = consensus(self.runs)
        scores = ScoreBlock(target, loadings, RIDGE).update(
            torch.zeros_like(run.scores), run.membership, run.profiles, 30
        )
        return scores, loadings

    def _set_penalties(self) -> None:
        """Turn each sparsity, given in standard errors of the entries that it thresholds, into a fixed weight."""
        module, options, factors = self.module, self.options, self.factors
        noise = module.preparation.per_feature(module.preparation.noise)
        sparsity = module.preparation.per_feature(noise.new_tensor(list(options.loading_sparsity.values())))
        module.loading_penalty = 2 * sparsity * noise * (factors.scores.square().mean() / self.target.n_cells).sqrt()
        score_noise = float((factors.loadings * noise).square().sum(1).mean().sqrt())
        weights = [2 * options.score_sparsity * score_noise, options.cluster_weight, options.graph_weight]
        module.weights = noise.new_tensor(weights)


def _in_joint_units(scores: Tensor, positions: Tensor) -> Tensor:
    """Map W (cells by factors) linearly, so that each factor counts as it does in the joint space: noise for little."""
    centered = (scores - scores.mean(0)).cpu().double()
    fitted = centered @ torch.linalg.lstsq(centered, positions.cpu().double(), driver="gelsd").solution
    return (fitted @ torch.linalg.eigh(fitted.T @ fitted).eigenvectors[:, -scores.shape[1] :]).to(scores)


def _per_cell(terms: dict[str, float], n_cells: int) -> dict[str, float]:
    return {name: value / n_cells for name, value in terms.items()}
