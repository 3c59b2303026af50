import anndata as ad
import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="session")
def plant():
    """Make Gaussian cells whose mean is a sum of one effect for each of the labels ``a``, ``b``, ..."""

    def make(levels=(4, 2), distances=(10, 7), *, n_cells=700, n_dimensions=12, seed=0):
        rng = np.random.default_rng(seed)
        axes = iter(np.linalg.qr(rng.normal(size=(n_dimensions, n_dimensions)))[0])
        points, obs = rng.normal(size=(n_cells, n_dimensions)), {}
        for name, k, distance in zip("abcd", levels, distances, strict=False):
            shares = np.geomspace(1, 0.5, k)
            obs[name] = rng.choice(k, n_cells, p=shares / shares.sum())
            points += np.array([next(axes) for _ in range(k)])[obs[name]] * distance / np.sqrt(2)
        obs = pd.DataFrame(obs, index=[f"cell{i}" for i in range(n_cells)]).astype(str).astype("category")
        return ad.AnnData(obs=obs, obsm={"X_scmcs": points.astype(np.float32)})

    return make
