"""Features and files as other tools spell and lay them out."""

import anndata as ad
import hdf5plugin
import mudata as md
import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_matrix

import mufacet as mf
from mufacet._data.names import find_features
from mufacet._data.peaks import merge_targets
from mufacet._data.reading import read_dataset, read_query

pytestmark = pytest.mark.filterwarnings("ignore")
SYMBOLS, IDS = [f"Gene_{i}" for i in range(60)], [f"ENSMUSG{i:011d}" for i in range(60)]
SPELLINGS = {
    "symbols": pd.DataFrame(index=SYMBOLS),
    "versioned ids": pd.DataFrame(index=[f"{name}.12" for name in IDS]),
    "Seurat": pd.DataFrame(index=[name.upper().replace("_", "-") for name in SYMBOLS]),
    "made unique": pd.DataFrame(index=[f"rna:{name}" for name in SYMBOLS]),
    "CELLxGENE": pd.DataFrame({"feature_name": SYMBOLS}, index=IDS),
    "Cell Ranger": pd.DataFrame({"gene_ids": IDS}, index=SYMBOLS),
}


@pytest.mark.parametrize("ours", ["CELLxGENE", "Cell Ranger"])
@pytest.mark.parametrize("theirs", SPELLINGS)
def test_a_query_may_spell_its_genes_in_any_way(mdata, dense, ours, theirs):
    reference, query = (ad.AnnData(mdata["rna"].X, var=SPELLINGS[name]) for name in (ours, theirs))
    found = read_query(query[:, ::-1], read_dataset(reference).schema)
    np.testing.assert_array_equal(dense(found, "rna"), reference.X.toarray())


def test_an_exact_name_wins_and_a_doubtful_one_is_not_guessed():
    var = pd.DataFrame({"gene_ids": ["ENSG1.2", "ENSG2", "ENSG3"]}, index=["rna:Ab-1", "rna:AB-1", "rna:NA"])
    wanted = ["rna:AB-1", "ab_1", "AB-1", "NA", "ENSG1", "other", None]
    assert find_features(wanted, var).tolist() == [1, -1, 1, 2, 0, -1, -1]


def called(adata, shift):
    adata = adata.copy()
    adata.var_names = [f"chr1:{2000 * i + shift}-{2000 * i + 500 + 2 * shift}" for i in range(adata.n_vars)]
    return adata


@pytest.mark.parametrize("is_dense", [False, True])
def test_peaks_called_per_sample_are_joined_by_overlap(mdata, dense, is_dense):
    atac = mdata["atac"]
    atac.X = atac.X.toarray() if is_dense else atac.X
    joined = ad.concat([called(atac[:60], 0), called(atac[60:], 150)], join="outer", label="sample")
    dataset = read_dataset(joined, batch_key="sample")
    holders = dataset.schema.features["atac"].holders_of(joined.var_names.get_indexer(called(atac, 150).var_names))
    expected = csr_matrix(atac.X).toarray()
    np.testing.assert_array_equal(dense(dataset, "atac")[:, holders], expected)
    assert dataset.modalities["atac"].panels.all()
    assert read_query(joined, dataset.schema).has_same_cells(dataset)
    np.testing.assert_array_equal(dense(read_query(called(atac, 70), dataset.schema), "atac")[:, holders], expected)


def test_both_calls_of_a_peak_get_its_estimate(mdata, fit):
    joined = ad.concat([called(mdata["atac"][:60], 0), called(mdata["atac"][60:], 150)], join="outer")
    mf.tl.impute(joined, fit(joined))
    first, second = (joined[:, called(mdata["atac"], shift).var_names].layers["imputed"] for shift in (0, 150))
    np.testing.assert_array_equal(first, second)
    assert first.mean() == pytest.approx((mdata["atac"].X > 0).mean(), rel=0.15)


@pytest.mark.parametrize("step", [500, 250])
def test_bins_and_sliding_windows_are_not_merged(step):
    assert merge_targets(pd.Index([f"chr1:{start}-{start + 500}" for start in range(0, 20_000, step)])) is None


@pytest.mark.parametrize("as_table", [True, False])
def test_proteins_in_obsm_give_what_a_mudata_gives(mdata, fit, method, tmp_path, as_table):
    paired, adata = md.MuData({"rna": mdata["rna"].copy(), "prot": mdata["adt"].copy()}), mdata["rna"].copy()
    adata.obsm["protein_expression"] = mdata["adt"].to_df() if as_table else mdata["adt"].X.toarray()
    for data in (paired, adata):
        mf.tl.impute(data, fit(data))
    np.testing.assert_array_equal(adata.obsm[f"X_{method}"], paired.obsm[f"X_{method}"])
    adata.write(tmp_path / "cells.h5ad")
    back = ad.read_h5ad(tmp_path / "cells.h5ad")
    np.testing.assert_array_equal(back.obsm["protein_expression_imputed"], paired["prot"].layers["imputed"])
    if method == "scmnmf":
        assert set(mf.tl.informative_features(back)["modality"]) == {"rna", "prot"}


def test_seurats_converted_raw_is_read(mdata, dense):
    rna = mdata["rna"]
    converted = rna[:, 10:].copy()
    converted.X = converted.X.toarray() - 1
    converted.raw = ad.AnnData(rna.X, var=pd.DataFrame({"_index": list(rna.var_names)}, index=map(str, range(60))))
    np.testing.assert_array_equal(dense(read_dataset(converted), "rna"), rna.X[:, 10:].toarray())


def test_a_file_of_snapatac2_is_read_without_its_fragments(mdata, dense, tmp_path):
    atac = mdata["atac"].copy()
    atac.obsm["fragment_paired"] = csr_matrix(([1], ([0], [2 * 10**9])), shape=(120, 3 * 10**9))
    atac.obsm["X_spectral"] = np.ones((120, 2))
    atac.write(tmp_path / "cells.h5ad", compression=hdf5plugin.FILTERS["zstd"])
    backed = mf.read_backed(tmp_path / "cells.h5ad")
    assert hasattr(backed.obsm["fragment_paired"], "dask")
    assert isinstance(backed.obsm["X_spectral"], np.ndarray)
    np.testing.assert_array_equal(dense(read_dataset(backed), "atac"), atac.X.toarray())
    with pytest.raises(TypeError, match=r"open its file with mufacet\.read_backed"):
        mf.tl.scmnmf(type("AnnData", (), {"to_memory": None})())
