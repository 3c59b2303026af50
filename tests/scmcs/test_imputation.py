import anndata as ad
import numpy as np
import pytest
from scipy import sparse

import mufacet as mf

QUICK = {"max_epochs": 6, "progress_bar": False}


def poisson_cells(log_rates, seed=0):
    rng = np.random.default_rng(seed)
    means = np.exp(log_rates) / np.exp(log_rates).sum(1, keepdims=True) * rng.lognormal(6, 0.4, (len(log_rates), 1))
    return ad.AnnData(sparse.csr_matrix(rng.poisson(means).astype(np.float32))), means


def test_planted_means_come_back_also_for_genes_left_out_of_training():
    rng = np.random.default_rng(1)
    adata, means = poisson_cells(rng.normal(size=300) + rng.normal(0, 0.8, (3, 300))[rng.integers(3, size=600)])
    adata.var["highly_variable"] = np.arange(300) < 150
    mf.tl.impute(adata, mf.tl.scmcs(adata, modalities=["rna"], n_clusters=3, **QUICK))
    error, noise = (np.square(values - means) / means for values in (adata.layers["imputed"], adata.X.toarray()))
    assert error[:, :150].mean() < 0.12 * noise.mean()
    assert error[:, 150:].mean() < 0.12 * noise.mean()


def test_data_without_structure_gets_none():
    adata, _ = poisson_cells(np.tile(np.random.default_rng(1).normal(size=300), (600, 1)))
    model = mf.tl.scmcs(adata, modalities=["rna"], **QUICK)
    imputed = model.get_imputed("rna", library_size=1e4)
    assert model.n_clusters == 1
    assert (imputed.std() / imputed.mean()).median() < 0.01


def test_layers_are_at_the_cells_depth_repeatable_and_leave_counts_alone():
    mdata = mf.datasets.simulate(200, n_genes=100, n_peaks=300, n_batches=2)
    before = mdata["rna"].X.copy()
    model = mf.tl.scmcs(mdata, n_clusters=4, batch_key="batch", **QUICK)
    mf.tl.impute(mdata, model)
    for name in ("rna", "adt"):
        np.testing.assert_allclose(mdata[name].layers["imputed"].sum(1), np.ravel(mdata[name].X.sum(1)), rtol=1e-4)
    open_peaks = mdata["atac"].layers["imputed"]
    assert 0 < open_peaks.min() < open_peaks.max() <= 1
    assert open_peaks.mean() == pytest.approx((mdata["atac"].X > 0).mean(), rel=0.1)
    genes = list(mdata["rna"].var_names[[5, 2]])
    np.testing.assert_array_equal(model.get_imputed("rna", features=genes), mdata["rna"].layers["imputed"][:, [5, 2]])
    assert (before != mdata["rna"].X).nnz == 0


def test_the_layer_of_counts_is_never_overwritten():
    mdata = mf.datasets.simulate(100, n_genes=100, n_peaks=0)
    mdata["rna"].layers["counts"] = mdata["rna"].X.copy()
    model = mf.tl.scmcs(mdata, layer="counts", n_clusters=2, **QUICK)
    with pytest.raises(ValueError, match="counts"):
        mf.tl.impute(mdata, model, key_added="counts")
    assert sparse.issparse(mdata["rna"].layers["counts"])


def test_antibodies_outside_a_batchs_panel_are_predicted_at_their_level():
    mdata = mf.datasets.simulate(600, n_genes=200, n_peaks=0, n_batches=2, batch_effect=0)
    truth = sparse.csr_matrix(mdata["adt"].X).toarray()
    second = (mdata.obs["batch"] == mdata.obs["batch"].cat.categories[1]).to_numpy()
    mdata["adt"].X = np.where(second[:, None] & (np.arange(20) < 6), 0, truth)
    imputed = mf.tl.scmcs(mdata, batch_key="batch", n_clusters=4, **QUICK).get_imputed("adt").to_numpy()
    np.testing.assert_allclose(imputed[second, :6].mean(0), truth[second, :6].mean(0), rtol=0.25)


def test_estimates_follow_further_training():
    mdata = mf.datasets.simulate(150, n_genes=80, n_peaks=0)
    model = mf.tl.scmcs(mdata, n_clusters=4, max_epochs=2, progress_bar=False)
    model.get_imputed("adt")
    model.train(20, lr=0.02, progress_bar=False)
    np.testing.assert_allclose(model.get_imputed("rna"), model.get_imputed("rna", mdata=mdata.copy()), rtol=1e-4)
