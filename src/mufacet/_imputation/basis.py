"""The terms on which features are regressed for imputation."""

import numpy as np
import torch
from torch import Tensor

from mufacet._data.chunk import Chunk
from mufacet._embedding.design import DesignMatrix
from mufacet._fitted import Fitted
from mufacet._linalg.functional import floored_softmax, on_sphere
from mufacet._linalg.kmeans import kmeans

N_LANDMARKS = 32
CELLS_PER_LANDMARK = 40
MAX_DESIGN_COLUMNS = 64
DESIGN_PRECISION = 4.0


def design_of(cells: Chunk, device: torch.device) -> DesignMatrix:
    """Give the design matrix of the cells' batches and covariates."""
    groups, covariates = (torch.as_tensor(part, device=device) for part in (cells.groups, cells.covariates))
    return DesignMatrix(groups, list(cells.n_levels), covariates)


class Basis(Fitted):
    """Describes a cell by a constant, its position, its nearness to landmarks, and its batch and covariates."""

    center: Tensor
    radius: Tensor
    landmarks: Tensor
    sharpness: Tensor
    n_levels: Tensor
    design_columns: Tensor
    term_means: Tensor

    def __init__(self) -> None:
        super().__init__("center", "radius", "landmarks", "sharpness", "n_levels", "design_columns", "term_means")

    def fit_transform(self, embedding: Tensor, cells: Chunk, seed: int) -> Tensor:
        """Learn the landmarks, and describe the cells."""
        self.center = embedding.mean(0)
        self.radius = (embedding - self.center).square().sum(1).mean().sqrt().clamp_min(1e-3)
        sphere = on_sphere((embedding - self.center) / self.radius)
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

    def forward(self, embedding: Tensor, cells: Chunk) -> Tensor:
        position = (embedding - self.center) / self.radius
        nearness = floored_softmax(-self.sharpness * torch.cdist(on_sphere(position), self.landmarks).square())
        terms = torch.cat([torch.ones_like(position[:, :1]), position, nearness], dim=1)
        if not len(self.design_columns):
            return terms - self.term_means
        groups = torch.as_tensor(cells.groups, device=terms.device)
        covariates = torch.as_tensor(cells.covariates, device=terms.device)
        known = groups < self.n_levels
        design = DesignMatrix(groups * known, self.n_levels.tolist(), covariates)
        known = torch.cat([torch.ones_like(covariates), known], dim=1)
        chosen = (design.columns[:, :, None] == self.design_columns) * (design.values * known)[:, :, None]
        return torch.cat([terms, chosen.sum(1)], dim=1) - self.term_means

    def has_term(self, level: int, n_continuous: int) -> bool:
        """Tell whether a level of the first categorical covariate, the batch, is among the largest."""
        return n_continuous + level in self.design_columns.tolist()

    @property
    def precision(self) -> Tensor:
        """The ridge penalty of each term."""
        widths = [1, len(self.center), len(self.landmarks), len(self.design_columns)]
        return self.center.new_tensor(np.repeat([0, 1, 1, DESIGN_PRECISION], widths))
