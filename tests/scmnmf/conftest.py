from dataclasses import dataclass

import numpy as np
import pytest
import torch
from scipy.sparse import csr_matrix

import mufacet as mf
from mufacet._linalg.sparse import place
from mufacet._scmnmf.coverage import Block
from mufacet._scmnmf.target import Target


@dataclass
class Problem:
    """A target in float64, with the dense data and mask that it stands for."""

    target: Target
    dense: np.ndarray
    mask: np.ndarray
    labels: np.ndarray


def _problem(seed: int, *, gaps: bool = False, batches: bool = False) -> Problem:
    rng = np.random.default_rng(seed)
    n_cells, widths = 60, (25, 12)
    labels = np.arange(n_cells) % 3
    scores = np.eye(3)[labels] + rng.gamma(1, 0.3, (n_cells, 3))
    blocks, masks = [], []
    for width in widths:
        panels, panel = np.ones((1, width), bool), np.zeros(n_cells, np.int64)
        if gaps:
            panels, panel = np.vstack([panels, rng.random((2, width)) < 0.7]), rng.integers(-1, 3, n_cells)
        masks.append(panels[panel] & (panel >= 0)[:, None])
        values = rng.poisson(scores @ rng.gamma(0.6, 2, (3, width))) * masks[-1]
        blocks.append(Block(place(csr_matrix(values, dtype=np.float64)), panel, panels))
    mask = np.hstack(masks)
    offsets, decoder = rng.normal(size=(2 * batches, n_cells)), rng.normal(0, 0.2, (2 * batches, sum(widths)))
    dense = (np.hstack([block.matrix.dense() for block in blocks]) - offsets.T @ decoder) * mask
    return Problem(Target(blocks, torch.tensor(offsets), torch.tensor(decoder)), dense, mask, labels)


@pytest.fixture(scope="session")
def problem():
    return _problem


@pytest.fixture(scope="session")
def simulate():
    """Small data with four clear cell types."""

    def make(n_cells=300, **options):
        defaults = {"n_genes": 200, "n_peaks": 400, "n_proteins": 12, "n_types": 4, "n_states": 1}
        return mf.datasets.simulate(n_cells, **(defaults | options))

    return make


@pytest.fixture(scope="session")
def fit():
    def run(data, **options):
        return mf.tl.scmnmf(data, **({"n_clusters": 4, "n_factors": 6, "progress_bar": False} | options))

    return run


@pytest.fixture(scope="session")
def fitted(simulate, fit):
    """Data and its model, which tests must not change."""
    mdata = simulate()
    return mdata, fit(mdata)
