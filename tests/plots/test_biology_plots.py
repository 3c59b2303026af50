import matplotlib.pyplot as plt
import mudata as md
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex
from matplotlib.text import Text
from sklearn.manifold import trustworthiness

import mufacet as mf
from mufacet.pl._layout import layout
from mufacet.pl._scatter import drawn_cells
from mufacet.pl._text import labels

# As mathtext, this would fail to draw; in a legend, it would be left out.
ODD = r"_a $\nope$ b"


@pytest.fixture(scope="module")
def saved_results(tmp_path_factory):
    mdata = mf.datasets.simulate(300, n_genes=100, n_peaks=200, n_proteins=10)
    first = mdata.obs["cell_type"].cat.categories[0]
    mdata.obs["cell_type"] = mdata.obs["cell_type"].cat.rename_categories({first: ODD})
    genes = [ODD, *mdata["rna"].var_names[1:]]
    mdata["rna"].var_names = genes
    mdata["rna"].layers["imputed"] = mdata["rna"].X.toarray() + 0.1
    mdata.obsm["X_umap"] = np.random.default_rng(0).normal(size=(300, 2))
    evidence = pd.DataFrame({"n_clusters": [2, 3], "stability": [0.7, 0.9], "stability_sd": 0.1, "score": [0.6, 0.8]})
    mdata.uns[ODD] = {"n_clusters": 3, "n_clusters_evidence": evidence}
    mdata.uns["scmcs"] = {"history": pd.DataFrame({ODD: [3.0, 2.0]}), "modality_weights": {ODD: 0.3, "adt": 0.7}}
    mf.tl.markers(mdata, "cell_type")
    mf.tl.enrichment(mdata, {ODD: genes[:10]}, genes=genes[:8])
    mf.tl.link_peaks(
        mdata, pd.DataFrame({"chrom": ["1"], "start": 0, "end": 9, "gene": ODD}), window=10**9, min_cells=1
    )
    mf.tl.interaction_modules(mdata, pd.DataFrame({"from": genes[:3], "to": np.roll(genes[:3], 1)}), genes=genes)
    mf.tl.survival(mdata, pd.DataFrame({"time": range(9), "event": 1, ODD: range(9)}), genes=[ODD])
    path = tmp_path_factory.mktemp("plots") / "results.h5mu"
    mdata.write(path)
    return md.read_h5mu(path)


@pytest.fixture
def results(saved_results):
    return saved_results.copy()


PLOTS = {
    "cluster_stability": {"key": ODD},
    "clusterings": {"keys": "cell_type"},
    "enrichment": {},
    "history": {},
    "imputation": {"features": ODD},
    "interaction_modules": {},
    "markers": {},
    "metrics": {},
    "modality_weights": {},
    "peak_links": {"gene": ODD},
    "sankey": {"keys": ["cell_type", "state"]},
    "survival": {},
}


@pytest.mark.parametrize("name", PLOTS)
def test_plots_follow_scanpy_and_keep_text_literal(results, monkeypatch, name):
    data = pd.DataFrame({"clustering": [ODD, ODD, "b"], "ari": [0.1, 0.2, 0.3]}) if name == "metrics" else results
    shown = []
    monkeypatch.setattr(plt, "show", lambda: shown.append(plt.gcf()))
    assert getattr(mf.pl, name)(data, show=True, **PLOTS[name]) is None
    (figure,) = shown
    figure.draw_without_rendering()
    assert any(ODD in text.get_text().replace(r"\$", "$") for text in figure.findobj(Text))

    given = plt.subplots(1, 3 if name == "imputation" else 1)[1]
    returned = getattr(mf.pl, name)(data, ax=given, show=False, **PLOTS[name])
    assert list(np.ravel(returned)) == list(np.ravel(given))
    assert all(ax.has_data() for ax in np.ravel(given))
    assert len(plt.get_fignums()) == 2 and len(shown) == 1


def test_cells_get_the_colors_in_uns(results):
    results.uns["state_colors"] = ["red", "blue"]
    results.obs.loc[results.obs_names[:5], "state"] = np.nan
    dots = mf.pl.clusterings(results, keys=["state", "cell_type"], show=False)[0].collections[0]
    drawn = {round(x, 5): to_hex(color) for (x, _), color in zip(dots.get_offsets(), dots.get_facecolors())}
    expected = np.array(["#ff0000", "#0000ff", "#d3d3d3"])[results.obs["state"].cat.codes]
    assert [drawn[round(float(x), 5)] for x in results.obsm["X_umap"][:, 0].astype(np.float32)] == list(expected)
    assert len(results.uns["cell_type_colors"]) == 4


def test_facets_are_drawn_on_their_own_subspaces(results):
    results.obs["facet_1"], results.obs["facet_2"] = results.obs["cell_type"], results.obs["state"]
    results.uns["facet"] = {"params": {}}
    results.obsm["X_facet_1"] = results["adt"].X.log1p().toarray()
    results.obsm["X_facet_2"] = np.arange(300.0)[:, None]
    axes = mf.pl.clusterings(results, subspaces=True, show=False)
    assert [ax.get_xlabel() for ax in axes] == ["UMAP of X_facet_1", "X_facet_2"]


def test_sankey_ribbons_are_the_contingency_table(results):
    ax = mf.pl.sankey(results, keys=["cell_type", "state"], min_fraction=0, show=False)
    widths = np.array(
        [np.ptp(p.vertices[p.vertices[:, 0] == p.vertices[0, 0], 1]) for p in ax.collections[0].get_paths()]
    )
    expected = pd.crosstab(results.obs["cell_type"], results.obs["state"]).to_numpy().ravel()
    np.testing.assert_allclose(widths / widths.sum() * 300, expected)


def test_thirty_long_names_neither_collide_nor_leave_the_figure(results):
    rng = np.random.default_rng(0)
    names = np.array([f"CD4-positive, alpha-beta memory T cell {i} of the lamina propria" for i in range(30)])
    results.obs["long"] = names[np.concatenate([np.arange(30), rng.geometric(0.5, 270)])]
    for ax in (
        mf.pl.sankey(results, keys=["long", "state"], show=False),
        mf.pl.clusterings(results, keys="long", show=False),
        mf.pl.markers(results, groupby="long", show=False),
    ):
        ax.figure.draw_without_rendering()
        texts = [text for text in dict.fromkeys(ax.findobj(Text)) if "CD4" in text.get_text() and text.get_visible()]
        boxes = [text.get_window_extent() for text in texts]
        assert len({text.get_text() for text in texts}) == 30
        assert all(box.count_overlaps(boxes) == 1 for box in boxes)
        assert all(ax.figure.bbox.padded(1).contains(*corner) for box in boxes for corner in box.corners())


def test_a_sample_of_a_million_cells_keeps_a_rare_cluster():
    codes = (np.arange(1_000_000) < 40).astype(np.int8)
    rows = drawn_cells(codes)
    assert len(rows) < 52_000 and codes[rows].sum() == 40


def test_the_layout_keeps_neighbors_and_separates_clusters():
    rng = np.random.default_rng(0)
    clusters = np.repeat(np.arange(8), 60)
    points = (6 * np.eye(8)[clusters] + rng.normal(size=(480, 8))).astype(np.float32)
    placed = layout(points)
    assert trustworthiness(points, placed) > 0.95
    assert mf.metrics.silhouette(placed, clusters) > 0.6
    assert np.isfinite(layout(np.zeros((30, 4), dtype=np.float32))).all()


def test_short_names_are_left_alone():
    assert labels(["B cell", 3]) == ["B cell", "3"]


@pytest.mark.parametrize(
    ("name", "remedy"), [("markers", "tl.markers"), ("history", "tl.scmcs"), ("clusterings", "tl.scmcs")]
)
def test_a_missing_result_names_the_call_to_run(name, remedy):
    with pytest.raises((KeyError, ValueError), match=remedy):
        getattr(mf.pl, name)(mf.datasets.simulate(50))
    assert not plt.get_fignums()


def test_facets_are_drawn_on_the_embedding_that_they_were_found_in():
    mdata = mf.datasets.simulate(60, n_genes=20, n_peaks=0, n_proteins=0)
    mdata.obs["facet_1"], mdata.obs["facet_2"] = mdata.obs["cell_type"], mdata.obs["state"]
    mdata.obsm["X_pca"], mdata.obsm["X_facet_1"] = np.random.default_rng(0).normal(size=(2, 60, 2))
    mdata.uns["facet"] = {"params": {"use_rep": "X_pca"}}
    assert [ax.get_xlabel() for ax in mf.pl.clusterings(mdata, show=False)] == ["X_pca", "X_pca"]


def test_a_gene_is_found_in_another_case_unless_that_is_ambiguous(results):
    table = results.uns["peak_links"]["table"]
    results.uns["peak_links"]["table"] = pd.concat(table.assign(gene=name) for name in ("Gad1", "Cs", "CS"))
    assert mf.pl.peak_links(results, "GAD1", show=False).get_title() == "Gad1"
    assert mf.pl.peak_links(results, "CS", show=False).get_title() == "CS"
    with pytest.raises(KeyError, match="no gene 'cs'"):
        mf.pl.peak_links(results, "cs")


@pytest.mark.parametrize("name", ["markers", "enrichment"])
def test_dot_plots_hold_their_keys_and_a_title(results, name):
    ax = getattr(mf.pl, name)(results, show=False)
    ax.set_title("Title")
    ax.figure.draw_without_rendering()
    assert all(ax.figure.bbox.contains(*corner) for corner in ax.get_tightbbox().corners())


def test_dots_are_the_means_of_cells_sized_on_all_their_genes(results, monkeypatch):
    monkeypatch.setattr("mufacet._biology.moments._PIECE_VALUES", 1)
    shown = [7, 2, 30]
    dots = mf.pl.markers(results, features={"rna": results["rna"].var_names[shown]}, show=False).collections[0]
    counts = results["rna"].to_df().astype(float)
    means = (
        counts.div(counts.sum(axis=1), axis=0).iloc[:, shown].groupby(results.obs["cell_type"], observed=True).mean()
    )
    np.testing.assert_allclose(dots.get_array(), (means / means.max()).to_numpy().ravel(), rtol=1e-6)
