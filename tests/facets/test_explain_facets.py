import matplotlib.pyplot as plt
import mudata as md
import numpy as np
import pandas as pd
import pytest
from scipy.stats import kruskal
from sklearn.decomposition import PCA
from sklearn.metrics import normalized_mutual_info_score, silhouette_score

import mufacet as mf
from mufacet._facets.association import association


@pytest.fixture(scope="module")
def faceted():
    """Three types in both modalities, and a state in the proteins alone."""
    mdata = mf.datasets.simulate(500, n_genes=150, n_peaks=0, n_proteins=40, n_types=3, state_modalities=["adt"])
    logs = np.hstack([np.log1p(adata.X.toarray()) for adata in mdata.mod.values()])
    mdata.obsm["X_pca"] = PCA(10, random_state=0).fit_transform(logs)
    mdata.obs["barcode"] = mdata.obs_names
    mdata["adt"].obs["_dose $x^$"] = mdata.obs["state"].cat.codes + np.random.default_rng(0).random(500)
    mf.tl.alternative_clusterings(mdata, n_clusters=[3, 2], use_rep="X_pca")
    return mdata


def test_tables_name_the_planted_markers_modality_and_annotations(faceted):
    mdata = faceted.copy()
    tables = mf.tl.explain_facets(mdata, n_top=3)
    markers = tables["markers"].query("facet == 'facet_2'")
    planted = mdata["adt"].var_names[mdata["adt"].varm["state_effect"].any(1)]
    assert markers.query("modality == 'adt'")["rank"].tolist() == [1, 2, 3] * 2
    assert set(markers.query("modality == 'adt'")["feature"]) <= set(planted)
    assert tables["modalities"].set_index(["facet", "modality"]).loc[("facet_2", "adt"), "share"] > 0.95

    associations = tables["associations"].query("facet == 'facet_2'").set_index("column")["association"]
    assert list(associations.index) == ["state", "adt:_dose $x^$", "cell_type"]
    assert associations["cell_type"] < 0.02 < 0.7 < associations.iloc[1]

    first, second = mdata.obs["facet_1"], mdata.obs["facet_2"]
    assert tables["diversity"].loc[0, "one_minus_nmi"] == pytest.approx(1 - normalized_mutual_info_score(first, second))
    silhouette = silhouette_score(mdata.obsm["X_facet_2"], second)
    assert tables["quality"].loc["facet_2", "silhouette"] == pytest.approx(silhouette, abs=1e-4)


def test_markers_hold_the_other_facets_fixed(faceted):
    # With few treated cells left in one type, that type's markers would pass for markers of the controls.
    rare = (faceted.obs["cell_type"] == "type_0") & (faceted.obs["state"] == "state_1")
    mdata = faceted[~rare | (np.arange(500) % 10 == 0)].copy()
    pooled = mf.tl.markers(mdata, "facet_2", modalities=["rna"], key_added=None)
    fixed = mf.tl.explain_facets(mdata, modalities=["rna"])["markers"].query("facet == 'facet_2'")
    assert len(fixed) <= 2 < 8 <= len(pooled)


def test_association_of_numbers_is_kruskal_and_wallis_epsilon_squared():
    rng = np.random.default_rng(0)
    codes = rng.integers(3, size=200)
    values = pd.Series(np.exp(codes + rng.normal(size=200)))
    statistic = kruskal(*(values[codes == code] for code in range(3))).statistic
    assert association(codes, values) == ("epsilon_squared", pytest.approx((statistic - 2) / (200 - 3)))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("numbers", [[3], [3, 2]])
def test_the_page_is_drawn_from_a_saved_file_and_goes_with_its_facets(faceted, numbers, tmp_path):
    mdata = faceted.copy()
    mf.tl.explain_facets(mdata)
    mf.tl.alternative_clusterings(mdata, n_clusters=numbers, use_rep="X_pca")
    with pytest.raises(KeyError, match=r"tl\.explain_facets"):
        mf.pl.facets(mdata, show=False)
    tables = mf.tl.explain_facets(mdata)
    mdata.write(tmp_path / "explained.h5mu")
    axes = mf.pl.facets(md.read_h5mu(tmp_path / "explained.h5mu"), show=False)
    axes[0].figure.canvas.draw()
    assert len(axes) == 4 * len(numbers)
    assert len(axes[0].collections[0].get_offsets()) == 500
    best = tables["markers"].query("facet == 'facet_1' and group == '0' and rank == 1")
    shown = {text.get_text() for text in axes[1].get_yticklabels()[:2]}
    assert shown == set(best["feature"] + " (" + best["modality"] + ")")
    assert axes[2].get_yticklabels()[0].get_text() == "cell_type"
    plt.close(axes[0].figure)


def test_only_the_users_columns_are_annotations(faceted):
    mdata = faceted.copy()
    for key in ("other", "named"):
        mf.tl.alternative_clusterings(mdata, n_clusters=[3], use_rep="X_pca", key_added=key)
    mdata.obs["named_1"] = mdata.obs["named_1"].cat.rename_categories(["B", "T", "NK"])
    columns = set(mf.tl.explain_facets(mdata)["associations"]["column"])
    assert columns == {"cell_type", "state", "adt:_dose $x^$", "named_1"}
    mf.tl.explain_facets(mdata, obs_keys="other_1")
    assert mf.pl.facets(mdata, show=False)[2].get_yticklabels()[0].get_text() == "other_1"
    plt.close()


def test_a_gene_that_every_cell_has_is_not_shown_as_a_marker(faceted):
    mdata = faceted.copy()
    counts, raised = mdata["rna"].X.toarray(), (mdata.obs["facet_1"] == "0").to_numpy()
    counts[:, 0] = np.random.default_rng(0).poisson(counts.sum(axis=1) * np.where(raised, 0.6, 0.1))
    mdata["rna"].X, abundant = counts, mdata["rna"].var_names[0]
    assert mf.tl.markers(mdata, "facet_1", modalities=["rna"], key_added=None)["feature"][0] == abundant
    mf.tl.explain_facets(mdata, modalities=["rna"])
    shown = [text.get_text() for text in mf.pl.facets(mdata, show=False)[1].get_yticklabels()]
    assert len(shown) > 5 and f"{abundant} (rna)" not in shown
    plt.close()


def test_barcodes_without_a_label_change_no_table(faceted):
    mdata = faceted.copy()
    for facet in ("facet_1", "facet_2"):
        mdata.obs.loc[mdata.obs_names[:50], facet] = np.nan
        mdata.obsm[f"X_{facet}"][:50] = 0
    tables, expected = mf.tl.explain_facets(mdata), mf.tl.explain_facets(mdata[50:].copy())
    for name in ("quality", "diversity", "associations"):
        pd.testing.assert_frame_equal(tables[name], expected[name], atol=1e-5)
    assert len(mf.pl.facets(mdata, show=False)[0].collections[0].get_offsets()) == 450
    plt.close()


def test_bad_input_is_refused(faceted):
    with pytest.raises(KeyError, match=r"tl\.alternative_clusterings"):
        mf.tl.explain_facets(mf.datasets.simulate(30))
    with pytest.raises(KeyError, match=r"'age'.*'cell_type'"):
        mf.tl.explain_facets(faceted, obs_keys="age")
    with pytest.raises(ValueError, match=r"tl\.alternative_clusterings"):
        mf.tl.explain_facets(faceted, key_added="facet")
