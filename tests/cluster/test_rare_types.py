import anndata as ad
import numpy as np
import pytest
from scipy.sparse import csr_matrix
from sklearn.metrics import average_precision_score

import mufacet as mf
from mufacet._data.chunk import Counts
from mufacet._data.reading import read_dataset
from mufacet._embedding.pca import PCA
from mufacet._embedding.sampling import fit_sample


def planted(types, n_genes=200, depth=1000, effects=None):
    rng = np.random.default_rng(0)
    effects = 1.5 * (rng.random((types.max() + 1, n_genes)) < 0.15)[types] if effects is None else effects
    rates = np.exp(rng.normal(0, 1, n_genes) + effects)
    rates *= depth * rng.lognormal(0, 0.4, (len(types), 1)) / rates.sum(1, keepdims=True)
    return ad.AnnData(csr_matrix(rng.poisson(rates), dtype=np.float32))


@pytest.fixture(scope="module")
def rare():
    types = np.random.default_rng(0).permutation(np.repeat(np.arange(5), [2500, 2000, 1450, 40, 10]))
    return planted(types), types


def test_the_sample_holds_a_type_of_ten_cells_also_from_disk(rare, tmp_path):
    adata, types = rare
    adata.write(tmp_path / "cells.h5ad")
    in_memory, on_disk = (read_dataset(data) for data in (adata, mf.read_backed(tmp_path / "cells.h5ad")))
    rows = fit_sample(in_memory, 1000, 0).index
    assert len(set(rows)) == 1000
    assert np.sum(in_memory.from_user_order(types)[rows] == 4) >= 9
    np.testing.assert_array_equal(fit_sample(on_disk, 1000, 0).index, rows)


def test_a_model_of_a_sample_finds_that_type(rare):
    adata, types = rare[0].copy(), rare[1]
    mf.tl.scmnmf(adata, n_factors=8, sample_size=1000, n_passes=0, progress_bar=False)
    np.testing.assert_array_equal((adata.obs["scmnmf"] == "4").to_numpy(), types == 4)


def test_components_are_added_for_many_types_but_not_for_variation_within_one():
    types, rng = np.repeat(np.arange(60), 25), np.random.default_rng(1)
    programmes = 0.1 * rng.normal(size=(1500, 60)) @ rng.normal(size=(60, 400))
    found = [PCA(), PCA()]
    for pca, effects in zip(found, (None, programmes)):
        pca.fit_transform(Counts.complete(planted(types, 400, 3000, effects).X, "rna"), 0)
        assert pca.reliability[39] > 0.3
    assert 59 <= len(found[0].variances) < 80
    assert len(found[1].variances) == 40


def test_the_rank_and_the_consensus_keep_the_programme_of_a_rare_type():
    types = np.repeat(np.arange(4), [600, 500, 388, 12])
    adata = planted(types)
    table = mf.tl.select_rank(adata, ranks=[3, 5, 8], n_restarts=2, progress_bar=False)
    assert table["n_underfitted"][0] == 1
    assert adata.uns["rank_selection"]["n_factors"] > 3
    mf.tl.scmnmf(adata, n_factors=6, n_restarts=5, cluster_weight=0, progress_bar=False)
    assert max(average_precision_score(types == 3, factor) for factor in adata.obsm["X_scmnmf"].T) > 0.99
