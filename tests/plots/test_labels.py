"""No plot's labels collide, are cut off or stand on another panel, and no plot changes the user's data."""

from pathlib import Path

import anndata as ad
import matplotlib.pyplot as plt
import mudata as md
import numpy as np
import pandas as pd
import pytest

import mufacet as mf
from mufacet.pl._canvas import fitted_panels

LONG = "CD4-positive, alpha-beta memory T cell"


@pytest.fixture(scope="module")
def results():
    mdata = mf.datasets.simulate(500, n_genes=120, n_peaks=60, n_proteins=8, n_types=3, state_effect=1.5)
    rng = np.random.default_rng(0)
    mdata["rna"].var_names = genes = [f"ENSG{number:011d}" for number in range(120)]
    mdata.obs["few"] = mdata.obs["cell_type"].cat.rename_categories([f"{LONG} {i}" for i in range(3)])
    mdata.obs["many"] = pd.Categorical(np.arange(500) % 100).rename_categories(str)
    mdata.obs["donor"], mdata.obs["depth"] = np.arange(500) // 125, rng.lognormal(15, size=500)
    model = mf.tl.scmnmf(mdata, n_clusters=3, n_factors=6, progress_bar=False)
    mf.tl.impute(mdata, model)
    mf.tl.transfer_labels(mdata, model, ["few", "many"])
    mf.tl.alternative_clusterings(mdata, n_clusters=[3, 2], use_rep="X_scmnmf")
    mf.tl.explain_facets(mdata)
    mf.tl.markers(mdata, "few")
    mf.tl.enrichment(mdata, {f"{LONG} {i}": genes[i : i + 20] for i in range(12)}, genes=genes[:20])
    for groupby in ("few", "many"):
        mf.tl.differential_abundance(mdata, "state", sample_key="donor", groupby=groupby, key_added=groupby)
    mf.tl.differential_expression(mdata, "state", sample_key="donor", groupby="few", modalities=["rna"], min_cells=3)
    edges = pd.DataFrame([(a, b) for a in genes[:30] for b in genes[:30] if a < b], columns=["node1", "node2"])
    mf.tl.interaction_modules(mdata, edges, genes=genes)
    cohort = pd.DataFrame(rng.random((30, 4)), columns=genes[:4]).assign(time=np.arange(1, 31) * 900, event=1)
    mf.tl.survival(mdata, cohort, genes=genes[:4])
    # A hundred tight clusters, nearly all in one corner.
    centers = rng.exponential(size=(100, 2)) ** 2
    mdata.obsm["X_umap"] = centers[mdata.obs["many"].cat.codes] + rng.normal(scale=1e-3, size=(500, 2))
    return mdata


GENES = [f"ENSG{number:011d}" for number in range(2)]
CALLS = [
    ("clusterings", {"keys": ["few", "many", "depth", GENES[0], "factor_1"]}),
    ("sankey", {"keys": ["few", "many", "scmnmf"]}),
    ("factors", {"groupby": ["few", "many", "state"]}),
    ("factors", {"factors": 1, "n_top": 0}),
    ("loadings", {"factors": [1, 2]}),
    ("markers", {}),
    ("markers", {"groupby": "many"}),
    ("markers", {"features": [GENES[0], "protein_0"]}),
    ("imputation", {"features": GENES}),
    ("facets", {}),
    ("history", {"key": "scmnmf"}),
    ("tree", {"key": "scmnmf", "groupby": "few", "n_clusters": 100}),
    ("cluster_stability", {"key": "scmnmf"}),
    ("modality_weights", {"key": "scmnmf"}),
    ("mapping", {"label": "few"}),
    ("mapping", {"label": "many"}),
    ("enrichment", {}),
    ("differential_abundance", {"key": "few"}),
    ("differential_abundance", {"key": "many"}),
    ("differential_expression", {}),
    ("interaction_modules", {}),
    ("survival", {"genes": [f"ENSG{number:011d}" for number in range(4)]}),
]


@pytest.mark.parametrize(("name", "options"), CALLS)
def test_labels_stay_apart_and_only_missing_colours_are_written(results, faults, name, options):
    results.uns["few_colors"] = ["red"]
    obs, uns, obsm = results.obs.copy(), dict(results.uns), dict(results.obsm)
    getattr(mf.pl, name)(results, show=False, **options)
    assert faults(plt.gcf()) == []
    pd.testing.assert_frame_equal(results.obs, obs)
    assert results.uns["few_colors"] == ["red"] and all(results.uns[key] is value for key, value in uns.items())
    assert set(results.obsm) == set(obsm) and all(key.endswith("_colors") for key in results.uns.keys() - uns.keys())


def test_cluster_numbers_give_way_in_a_small_panel(results, faults):
    figure, ax = plt.subplots(figsize=(3, 3))
    mf.pl.clusterings(results, keys="many", ax=ax, show=False).get_legend().remove()
    assert faults(figure) == []
    assert 10 < sum(text.box is not None for text in ax.texts) < 100


def test_a_batch_that_leads_in_one_spot_is_not_named_like_a_cluster():
    points = np.random.default_rng(0).normal(size=(900, 2))
    batch = np.where(np.hypot(*points.T) < 0.5, "B3", np.resize(["B1", "B2", "B3"], 900))
    cells = ad.AnnData(obs=pd.DataFrame({"batch": batch}, np.arange(900).astype(str)), obsm={"X_umap": points})
    cells.obs["half"] = np.where(points[:, 0] > 0, "R", "L")
    for key, n_names in (("batch", 0), ("half", 2)):
        ax = mf.pl.clusterings(cells, keys=key, basis="X_umap", show=False)
        assert sum(hasattr(text, "box") for text in ax.texts) == n_names


@pytest.mark.parametrize(
    "name", ["clusterings", "sankey", "facets", "factors", "loadings", "markers", "history", "modality_weights"]
)
def test_results_stored_by_the_first_release_are_drawn(faults, name):
    stored = md.read_h5mu(Path(__file__).parents[1] / "data" / "saved" / "results.h5mu")
    axes = getattr(mf.pl, name)(stored, show=False)
    assert faults(plt.gcf()) == []
    if name == "facets":
        assert {text.get_text() for text in axes[2].get_yticklabels()} <= {"cell_type", "state", "batch"}


def test_the_check_sees_each_kind_of_fault(faults):
    figure, (left, right) = plt.subplots(1, 2)
    assert faults(figure) == []
    left.text(0.1, 0.5, "one"), left.text(0.12, 0.5, "other"), left.text(1.5, 0.5, "astray"), right.text(2, 0, "lost")
    assert set(faults(figure)) == {
        "'one' overlaps 'other'",
        "'astray' stands on another panel",
        "'lost' leaves the figure",
    }


def test_fitted_panels_keep_their_size_and_a_gap():
    with fitted_panels(None, [(2, 1), (1, 3), (2, 2)], n_columns=2) as axes:
        axes[1].set_yticks([0.5], [LONG])
    np.testing.assert_allclose([ax.bbox.size / ax.figure.dpi for ax in axes], [(2, 1), (1, 3), (2, 2)])
    boxes = [ax.get_tightbbox().padded(0.14 * ax.figure.dpi) for ax in axes]
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)
