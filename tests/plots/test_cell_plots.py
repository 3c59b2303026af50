"""What the pictures of cells, factors and markers show."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_matrix, diags

import mufacet as mf
from mufacet._biology.specificity import most_specific
from mufacet.pl._layout import extend

N_EMPTY = 40


@pytest.fixture(scope="module")
def fitted():
    """Cells whose first barcodes are empty. The UMAP's first coordinate is the row, which tells the dots apart."""
    mdata = mf.datasets.simulate(340, n_genes=100, n_peaks=200, n_proteins=10)
    for adata in mdata.mod.values():
        adata.X = csr_matrix(diags((np.arange(340) >= N_EMPTY).astype(np.float32)) @ adata.X)
    mdata["adt"].var_names = [mdata["rna"].var_names[0], *mdata["adt"].var_names[1:]]
    mf.tl.impute(mdata, mf.tl.scmnmf(mdata, n_clusters=4, n_factors=5, progress_bar=False))
    mdata.obsm["X_umap"] = np.column_stack([np.arange(340.0), np.random.default_rng(0).normal(size=340)])
    return mdata


@pytest.fixture
def mdata(fitted):
    return fitted.copy()


def drawn(ax):
    dots = ax.collections[0]
    return pd.Series(np.asarray(dots.get_array()), np.asarray(dots.get_offsets())[:, 0].astype(int)).sort_index()


def ticks(ax):
    return [text.get_text() for text in ax.get_yticklabels()]


@pytest.mark.parametrize("dtype", [float, int, "Int64"])
def test_a_number_gets_a_colour_bar_and_writes_nothing(mdata, dtype):
    mdata.obs["depth"] = pd.Series(np.arange(340) * 7, mdata.obs_names).astype(dtype)
    before = set(mdata.uns)
    ax = mf.pl.clusterings(mdata, keys="depth", show=False)
    np.testing.assert_array_equal(drawn(ax), np.arange(N_EMPTY, 340) * 7)
    assert ax.collections[0].colorbar is not None and ax.get_legend() is None
    assert set(mdata.uns) == before


@pytest.mark.parametrize("n_clusters", [2, 60])
def test_clusters_that_are_numbers_keep_their_legend(mdata, n_clusters):
    mdata.obs["kmeans"] = np.arange(340) % n_clusters
    assert len(mf.pl.clusterings(mdata, keys="kmeans", show=False).get_legend().get_texts()) == n_clusters
    assert "kmeans_colors" not in mdata.uns


@pytest.mark.parametrize("layer", [None, "imputed"])
def test_genes_are_drawn_at_one_depth_and_proteins_and_peaks_as_they_are(mdata, layer):
    shared, peak = mdata["rna"].var_names[0], mdata["atac"].var_names[3]
    axes = mf.pl.clusterings(mdata, keys=[shared.upper(), peak], layer=layer, show=False)
    assert [ax.get_title() for ax in axes] == [f"{shared} (rna)", f"{shared} (adt)", f"{peak} (atac)"]
    rna, adt, atac = (mdata[name].to_df(layer).to_numpy(float)[N_EMPTY:] for name in ("rna", "adt", "atac"))
    depth = rna.sum(axis=1)
    np.testing.assert_allclose(drawn(axes[0]), np.log1p(rna[:, 0] / depth * np.median(depth)), rtol=1e-5)
    np.testing.assert_allclose(drawn(axes[1]), np.log1p(adt[:, 0]), rtol=1e-5)
    np.testing.assert_allclose(drawn(axes[2]), atac[:, 3], rtol=1e-5)


def test_a_shared_name_is_taken_from_the_modality_that_has_the_layer(mdata):
    del mdata["rna"].layers["imputed"]
    ax = mf.pl.clusterings(mdata, keys=mdata["rna"].var_names[0], layer="imputed", show=False)
    assert ax.get_title().endswith("(adt)")


def test_normalised_values_are_kept_and_cells_without_the_modality_are_grey(mdata):
    proteins = mdata["adt"][::-1][:200].copy()
    logged = np.log1p(proteins.X.toarray())
    proteins.X = logged - logged.mean(axis=1, keepdims=True)
    mdata.mod["adt"] = proteins
    ax = mf.pl.clusterings(mdata, keys=f"adt:{proteins.var_names[0]}", show=False)
    np.testing.assert_allclose(drawn(ax), proteins.X[::-1, 0], rtol=1e-5)
    assert len(ax.collections[1].get_offsets()) == 100


def test_a_gene_is_the_same_however_it_is_stored(mdata, tmp_path):
    genes = mdata["rna"].copy()
    genes.obs["scmnmf"], genes.obsm = mdata.obs["scmnmf"], {key: mdata.obsm[key] for key in ("X_umap", "X_scmnmf")}
    name, symbols = genes.var_names[7], [f"S{i}" for i in range(100)]
    expected = drawn(mf.pl.clusterings(genes, keys=name, show=False))
    genes.write(tmp_path / "genes.h5ad")
    genes.layers["by_column"], genes.layers["dense"], genes.raw = genes.X.tocsc(), genes.X.toarray(), genes
    genes.var["feature_name"] = symbols
    for data, key, layer in [
        (mf.read_backed(tmp_path / "genes.h5ad"), name, None),
        (genes, "S7", "by_column"),
        (genes[::-1], name, "dense"),
        (genes[:, ::-1].copy(), name, "raw"),
    ]:
        np.testing.assert_allclose(drawn(mf.pl.clusterings(data, keys=key, layer=layer, show=False)), expected, 1e-5)
    with pytest.raises(KeyError, match="has no 'denoised'"):
        mf.pl.clusterings(genes, keys=name, layer="denoised")


def test_factors_and_modality_weights_are_drawn(mdata):
    mdata.obsm["weights"] = pd.DataFrame({"rna": np.linspace(0, 1, 340)}, mdata.obs_names)
    factor, same, weight = mf.pl.clusterings(mdata, keys=["factor_2", "scmnmf:factor_2", "weights:rna"], show=False)
    np.testing.assert_array_equal(drawn(factor), mdata.obsm["X_scmnmf"][N_EMPTY:, 1])
    np.testing.assert_array_equal(drawn(same), drawn(factor))
    np.testing.assert_array_equal(drawn(weight), np.linspace(0, 1, 340)[N_EMPTY:])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keys": "nothing"}, "neither a column of obs nor a feature"),
        ({"keys": "factor_6"}, "numbered 1 to 5"),
        ({"keys": "scmcs"}, r"tl\.scmcs"),
        ({"keys": [str(i) for i in range(101)]}, "limit of 100"),
    ],
)
def test_unknown_keys_are_refused_before_a_figure_is_made(mdata, options, message):
    with pytest.raises((KeyError, ValueError), match=message):
        mf.pl.clusterings(mdata, **options)
    assert not plt.get_fignums()


def test_barcodes_that_are_no_cell_change_no_plot(mdata):
    gene = mdata["rna"].var_names[1]

    def numbers(data):
        options = {"show": False}
        return [
            mf.pl.clusterings(data, keys="state", basis="scmnmf", **options).collections[0].get_offsets(),
            mf.pl.imputation(data, gene, **options)[0].collections[0].get_offsets(),
            mf.pl.factors(data, groupby="state", **options)[0].images[0].get_array(),
            mf.pl.markers(data, features=gene, groupby="state", **options).collections[0].get_sizes(),
            [bar.get_height() for bar in mf.pl.sankey(data, keys=["state", "scmnmf"], **options).patches],
        ]

    for with_empty, without in zip(numbers(mdata), numbers(mdata[N_EMPTY:].copy()), strict=True):
        np.testing.assert_allclose(with_empty, without, rtol=1e-5)


def test_a_umap_may_leave_cells_out(mdata):
    mdata.obsm["X_umap"][:100] = np.nan
    assert list(drawn(mf.pl.clusterings(mdata, keys="factor_1", show=False)).index) == list(range(100, 340))


def test_a_sampled_layout_is_the_same_whatever_colours_it(mdata, monkeypatch):
    monkeypatch.setattr("mufacet.pl._layout.MAX_CELLS", 100)
    mdata.obs["rare"] = np.where(np.arange(340) % 50, "common", "rare")
    one, other = (mf.pl.clusterings(mdata, keys=key, basis="scmnmf", show=False) for key in ("rare", "factor_1"))
    places = [np.sort(ax.collections[0].get_offsets(), axis=0) for ax in (one, other)]
    assert len(places[0]) == 300
    np.testing.assert_allclose(*places)


def test_added_points_land_on_an_island_and_not_between_two():
    rng = np.random.default_rng(0)
    anchors, points = rng.normal(size=(2, 200, 5)).astype(np.float32)
    places = np.column_stack([100 * (anchors[:, 0] > 0), rng.random(200)])
    x = extend(anchors, places, points)[:, 0]
    assert np.mean(np.minimum(x, 100 - x) < 1e-6) == 1
    assert np.mean((x > 50) == (points[:, 0] > 0)) > 0.8


def test_factors_are_named_and_averaged_by_each_column(mdata):
    *usages, _ = mf.pl.factors(mdata, groupby=["cell_type", "state"], factors=[3, 1], show=False)
    for ax, column in zip(usages, ["cell_type", "state"], strict=True):
        scores = pd.DataFrame(mdata.obsm["X_scmnmf"][N_EMPTY:, [2, 0]])
        means = scores.groupby(mdata.obs[column].cat.codes.to_numpy()[N_EMPTY:]).mean()
        np.testing.assert_allclose(ax.images[0].get_array(), (means / means.max()).T, rtol=1e-5)
    best = mf.tl.informative_features(mdata, by="factor", n_top=3).groupby(["group", "modality"])["feature"]
    explained = mdata.uns["scmnmf"]["variance_explained"]
    for modality, prefix in {"rna": ": ", "adt": "adt: "}.items():
        factor = explained[modality].idxmax()
        (name,) = ticks(mf.pl.factors(mdata, factors=factor, show=False)[0])
        assert name.startswith(f"{factor[-1]}: ") and prefix + ", ".join(best.get_group((factor, modality))) in name
    assert ticks(mf.pl.factors(mdata, n_top=0, show=False)[0]) == list("12345")


@pytest.mark.parametrize("order", ["informative", "loading"])
def test_loadings_are_sorted_by_what_is_drawn(mdata, order):
    for ax in mf.pl.loadings(mdata, factors=[1, 2], order=order, show=False):
        widths = [bar.get_width() for bar in ax.patches]
        assert len(widths) > 1 and widths == sorted(widths, reverse=True)


def test_the_size_legend_reads_off_the_share_of_cells(mdata):
    peak = mdata["atac"].var_names[np.argsort(mdata["atac"].X.getnnz(axis=0))[40]]
    features = {"rna": mdata["rna"].var_names[1], "atac": peak}
    ax = mf.pl.markers(mdata, features=features, groupby="state", show=False)
    key = ax.get_legend()
    assert len(key.get_texts()) == 4
    areas = ax.collections[0].get_sizes().reshape(2, 2)
    for text, handle in zip(key.get_texts(), key.legend_handles, strict=True):
        genes, _, peaks = text.get_text().replace("%", "").strip(")").split()
        for column, (name, percent) in enumerate({"rna": genes, "atac": peaks}.items()):
            seen = (mdata[name].to_df()[features[name]] > 0)[N_EMPTY:].groupby(mdata.obs["state"], observed=True).mean()
            np.testing.assert_allclose(areas[:, column] / handle.get_markersize() ** 2 * float(percent), 100 * seen)


def test_a_marker_that_other_cells_lack_comes_before_an_abundant_one():
    rows = [
        ("rna", "everywhere", 3.1, 1.0, 0.9),
        ("rna", "with depth", 0.3, 0.9, 0.3),
        ("rna", "in a few", 8.0, 0.05, 0.0),
        ("rna", "telling", 2.5, 0.8, 0.1),
        ("prot", "background", 0.4, 1.0, 0.6),
        ("prot", "bright", 4.0, 1.0, 1.0),
    ]
    table = pd.DataFrame(rows, columns=["modality", "feature", "log2_fold_change", "fraction_in", "fraction_out"])
    ranked = most_specific(table.assign(group="0"), {"rna": "rna", "prot": "adt"})
    assert set(ranked.query("rank == 1")["feature"]) == {"telling", "bright"}


def test_the_dot_plot_takes_markers_by_specificity_or_by_rank(mdata):
    table = mf.tl.markers(mdata, "cell_type", modalities=["rna"])
    for order, ranked in {"rank": table, "specificity": most_specific(table, {})}.items():
        ax = mf.pl.markers(mdata, order=order, show=False)
        assert [text.get_text() for text in ax.get_xticklabels()] == list(ranked.query("rank <= 2")["feature"].unique())
