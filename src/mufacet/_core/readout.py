"""From an embedding to an estimate of every feature, whether or not it was trained on."""

import numpy as np
import torch
from scipy.sparse import csr_matrix
from torch import Tensor
from torch.nn.functional import normalize

from .cells import Cells, Counts
from .design import Design
from .devices import row_blocks
from .features import cells_per_feature
from .fitted import Fitted
from .kmeans import group_means, kmeans, nearest_centre
from .mixture import floored_softmax, on_sphere
from .normalization import panel_share
from .poisson import poisson_regression
from .sparse import SparseMatrix, column_sums, per_entry, row_sums, with_values

N_LANDMARKS = 32
CELLS_PER_LANDMARK = 40
MAX_DESIGN_COLUMNS = 64
# Groups of cells times features in one regression; beyond it, like cells are pooled.
BUDGET = 500_000
MIN_GROUPS = 192
DESIGN_PRECISION = 4.0


def targets(counts: Counts) -> csr_matrix:
    """Give what decoders fit: counts, or for ATAC whether a peak was seen."""
    return with_values(counts.matrix, np.ones_like(counts.matrix.data)) if counts.kind == "atac" else counts.matrix


def design_of(cells: Cells, device: torch.device) -> Design:
    """Give the design matrix of the cells' batches and covariates."""
    groups, covariates = (torch.as_tensor(part, device=device) for part in (cells.groups, cells.covariates))
    return Design(groups, list(cells.n_levels), covariates)


class Basis(Fitted):
    """Describes a cell by a constant, its position, its nearness to landmarks, and its batch and covariates."""

    centre: Tensor
    radius: Tensor
    landmarks: Tensor
    sharpness: Tensor
    n_levels: Tensor
    design_columns: Tensor
    term_means: Tensor

    def __init__(self) -> None:
        super().__init__("centre", "radius", "landmarks", "sharpness", "n_levels", "design_columns", "term_means")

    def fit_transform(self, embedding: Tensor, cells: Cells, seed: int) -> Tensor:
        """Learn the landmarks, and describe the cells."""
        self.centre = embedding.mean(0)
        self.radius = (embedding - self.centre).square().sum(1).mean().sqrt().clamp_min(1e-3)
        sphere = on_sphere((embedding - self.centre) / self.radius)
        self.landmarks, nearest = kmeans(
            sphere, min(N_LANDMARKS, len(sphere) // CELLS_PER_LANDMARK + 1), seed=seed, n_iter=5
        )
        self.sharpness = 2 / (sphere - self.landmarks[nearest]).square().sum(1).mean().clamp_min(1e-2)
        self.n_levels = torch.tensor(cells.n_levels, dtype=torch.long, device=embedding.device)
        # Only the largest levels get a term; cells of the others, as of unseen ones, are estimated as average.
        design = design_of(cells, embedding.device)
        sizes = torch.bincount(design.columns.flatten(), minlength=design.n_columns)
        self.design_columns = sizes.argsort(descending=True, stable=True)[:MAX_DESIGN_COLUMNS]
        self.term_means = embedding.new_zeros(())
        terms = self(embedding, cells)
        self.term_means = terms.mean(0)
        self.term_means[0] = 0
        return terms - self.term_means

    def forward(self, embedding: Tensor, cells: Cells) -> Tensor:
        position = (embedding - self.centre) / self.radius
        nearness = floored_softmax(-self.sharpness * torch.cdist(on_sphere(position), self.landmarks).square())
        terms = torch.cat([torch.ones_like(position[:, :1]), position, nearness], dim=1)
        if not len(self.design_columns):
            return terms - self.term_means
        groups = torch.as_tensor(cells.groups, device=terms.device)
        covariates = torch.as_tensor(cells.covariates, device=terms.device)
        known = groups < self.n_levels
        design = Design(groups * known, self.n_levels.tolist(), covariates)
        known = torch.cat([torch.ones_like(covariates), known], dim=1)
        chosen = (design.columns[:, :, None] == self.design_columns) * (design.values * known)[:, :, None]
        return torch.cat([terms, chosen.sum(1)], dim=1) - self.term_means

    @property
    def precision(self) -> Tensor:
        """The ridge penalty of each term."""
        widths = [1, len(self.centre), len(self.landmarks), len(self.design_columns)]
        return self.centre.new_tensor(np.repeat([0, 1, 1, DESIGN_PRECISION], widths))


class Readout(Fitted):
    """A log-linear model of one modality's rates, with each feature's spread round it."""

    abundance: Tensor
    coefficients: Tensor
    dispersion: Tensor
    depth_coefficients: Tensor
    depth_range: Tensor

    def __init__(self) -> None:
        super().__init__("abundance", "coefficients", "dispersion", "depth_coefficients", "depth_range")

    def fit(self, counts: Counts, terms: Tensor, precision: Tensor, seed: int) -> None:
        """Learn from the cells that have the modality."""
        if not counts.measured.all():
            terms, counts = terms[counts.measured], counts.take(counts.measured)
        matrix = targets(counts)
        totals = column_sums(matrix)
        self.abundance = terms.new_tensor(totals / np.maximum(cells_per_feature(counts), 1))
        host_depth = self.depth(counts)
        depth = terms.new_tensor(host_depth)
        self.depth_coefficients = torch.linalg.solve(terms.T @ terms + precision.diag(), terms.T @ depth.log())
        self.depth_range = torch.stack(depth.aminmax())

        n_groups = max(MIN_GROUPS, BUDGET // matrix.shape[1])
        group = torch.arange(len(terms), device=terms.device)
        if n_groups < len(terms):
            rows = torch.randperm(len(terms), generator=torch.Generator().manual_seed(seed))[:n_groups]
            centres = terms[rows]
            for _ in range(2):
                group = nearest_centre(terms, centres).unique(return_inverse=True)[1]
                centres = group_means(terms * depth[:, None], group, int(group.max()) + 1)[0]
                centres = centres / centres[:, :1]
            terms = centres
        panel = torch.as_tensor(counts.panel, dtype=torch.long, device=terms.device)
        by_panel = terms.new_zeros(len(terms), len(counts.panels)).index_put_((group, panel), depth, accumulate=True)
        panels = terms.new_tensor(counts.panels)
        moments = (SparseMatrix(matrix, terms.device).T @ terms[group]).T
        self.coefficients, squares = torch.empty_like(moments), torch.empty_like(moments[0])
        for columns in row_blocks(matrix.shape[1], 4 * len(terms)):
            exposure = by_panel.sum(1, keepdim=True) if counts.panels.all() else by_panel @ panels[:, columns]
            self.coefficients[:, columns], fitted = poisson_regression(
                terms, exposure, moments[:, columns].contiguous(), precision
            )
            squares[columns] = (fitted.square() / exposure.clamp_min(1e-6)).sum(0)
        # For gamma-Poisson counts, x (x - 1) has the mean (1 + dispersion) times the squared mean.
        pairs = terms.new_tensor(
            column_sums(matrix, matrix.data * (matrix.data - 1).clip(0) / per_entry(matrix, host_depth))
        )
        # Twice the standard error is taken off, so that Poisson noise is not mistaken for spread.
        error = (2 / (squares * depth.mean()).clamp_min(1e-6)).sqrt()
        self.dispersion = (pairs / squares.clamp_min(1e-20) - 1 - 2 * error).clamp(0, 10)

    def depth(self, counts: Counts) -> np.ndarray:
        """Give each cell's total, scaled up to all features where some were not measured."""
        return row_sums(targets(counts)) / panel_share(counts, self.abundance.numpy(force=True))

    def forward(self, counts: Counts, terms: Tensor, library_size: float | None) -> Tensor:
        """Give expected counts, or for ATAC probabilities, at each cell's own depth or at ``library_size``."""
        usual = (terms @ self.depth_coefficients).exp().clamp(*self.depth_range)
        depth = torch.where(
            torch.as_tensor(counts.measured, device=terms.device), terms.new_tensor(self.depth(counts)), usual
        )[:, None]
        rates = floored_softmax(terms @ self.coefficients)
        if counts.kind == "atac":
            # Equal to the expected number where that is small, and never above 1.
            return rates.mul_(depth).tanh_()
        # The posterior mean: a feature that varies beyond the embedding keeps part of the cell's own count.
        spread = self.dispersion * terms.new_tensor(np.pad(counts.panels, ((0, 1), (0, 0)))[counts.panel])
        observed = terms.new_tensor(counts.matrix.toarray())
        rates = rates * (1 + spread * observed) / (1 + spread * rates * depth)
        return normalize(rates, p=1, dim=1, eps=1e-30).mul_(depth if library_size is None else library_size)
