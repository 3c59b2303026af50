from pathlib import Path

import matplotlib.pyplot as plt
import mudata as md
import numpy as np
import pandas as pd
import pytest

import mufacet as mf

SAVED = Path(__file__).parents[1] / "data" / "saved"


@pytest.fixture(scope="module", params=["scmcs", "scmnmf"])
def result(request):
    cells = mf.datasets.simulate(500, n_genes=150, n_peaks=0, n_types=4, n_states=1)
    mdata, options = cells[:400].copy(), {"max_epochs": 2} if request.param == "scmcs" else {"n_factors": 6}
    model = getattr(mf.tl, request.param)(mdata, progress_bar=False, **options)
    return request.param, mdata, model, cells[400:].copy()


def cut(mdata, n_clusters, key, **options):
    mf.tl.recut(mdata, n_clusters, key=key, key_added="cut", **options)
    return mdata.obs["cut"].astype(str)


def test_cuts_are_nested_and_hold_the_default(result):
    key, mdata = result[0], result[1].copy()
    levels = {k: cut(mdata, k, key) for k in (1, 2, 4, 5, 12, 41)}
    assert levels[4].equals(mdata.obs[key].astype(str).rename("cut"))
    for (_, coarse), (k, fine) in zip(levels.items(), list(levels.items())[1:]):
        assert len(set(zip(coarse, fine))) == fine.nunique() == k
    mf.tl.recut(mdata, 6, key=key)
    assert mdata.obs[f"{key}_6"].value_counts(sort=False).is_monotonic_decreasing
    assert mdata.uns[f"{key}_6"]["n_gradient_splits"] in (1, 2)


def test_a_saved_and_shuffled_subset_gets_the_same_clusters(result, tmp_path):
    key, mdata = result[0], result[1].copy()
    form = {"scmcs": "h5mu", "scmnmf": "zarr"}[key]
    expected, path = cut(mdata, 9, key), tmp_path / f"cells.{form}"
    getattr(mdata[np.random.default_rng(0).permutation(400)[:60]].copy(), f"write_{form}")(path)
    subset = getattr(md, f"read_{form}")(path)
    assert cut(subset, 9, key).tolist() == expected[subset.obs_names].tolist()
    assert len(mf.pl.tree(subset, key="cut", n_clusters=9, show=False).get_yticks()) == 9
    plt.close("all")


def test_new_cells_map_to_any_level_with_a_saved_model(result, tmp_path):
    key, mdata, model, query = result[0], result[1].copy(), result[2], result[3].copy()
    model.save(tmp_path)
    getattr(mf.tl, key)(query, model=type(model).load(tmp_path))
    for k in (2, 15):
        pairs = set(zip(cut(mdata, k, key), mdata.obs["cell_type"]))
        assert set(zip(cut(query, k, key), query.obs["cell_type"])) <= pairs


def test_within_divides_named_clusters_and_leaves_the_rest(result):
    key, mdata = result[0], result[1].copy()
    mdata.obs[key] = mdata.obs[key].cat.rename_categories({"0": "T", "1": "B"})
    own, found = mdata.obs[key].astype(str), cut(mdata, 3, key, within="T")
    assert (found == own)[own != "T"].all()
    assert found[own == "T"].value_counts().index.tolist() == ["T,0", "T,1", "T,2"]
    mf.tl.recut(mdata, 2, key="cut", within=["T,0"], key_added="deeper")
    assert list(mdata.obs["deeper"].cat.categories) == ["T,0,0", "T,0,1", "T,1", "T,2", "B", "2", "3"]
    assert set(cut(mdata, 1, key, within=[2, 3])) in ({"T", "B", "2+3"}, {"T", "B", "3+2"})


def test_a_barcode_with_no_cluster_gets_none_and_a_new_fit_removes_old_cuts(result):
    key, mdata = result[0], result[1].copy()
    mdata.obs.loc[mdata.obs_names[0], f"{key}_leaf"] = -1
    mf.tl.recut(mdata, 3, key=key)
    assert mdata.obs[f"{key}_3"].isna().tolist() == [True] + [False] * 399
    getattr(mf.tl, key)(mdata, model=result[2])
    assert f"{key}_3" not in mdata.obs


def test_bad_requests_are_refused_and_change_nothing(result):
    key, mdata = result[0], result[1].copy()
    before = mdata.obs.copy()
    for options, message in [
        ({"n_clusters": 0}, "at least 1"),
        ({"n_clusters": 400}, "leaves that the tree has"),
        ({"within": ["7"]}, "must name clusters"),
        ({"key_added": "cell_type"}, "would replace"),
        ({"key_added": key}, "would replace"),
    ]:
        with pytest.raises(ValueError, match=message):
            mf.tl.recut(mdata, **{"n_clusters": 3, "key": key} | options)
    pd.testing.assert_frame_equal(mdata.obs, before)


def test_the_plots_show_which_splits_are_real(result):
    key, mdata = result[0], result[1].copy()
    ax = mf.pl.tree(mdata, key=key, n_clusters=6, groupby="cell_type", show=False)
    real, *others = (len(lines.get_segments()) for lines in ax.collections[:-1])
    assert (real, sum(others)) == (3, 2)
    assert {"Real split", "Cut through a gradient"} <= {text.get_text() for text in ax.get_legend().get_texts()}
    assert sum(int(text.get_text().split("(")[1].split()[0]) for text in ax.get_yticklabels()) == 400
    real = mf.pl.cluster_stability(mdata, key=key, show=False).lines[0]
    assert list(real.get_xdata()) == [2, 3, 4]
    assert max(real.get_ydata()) < 0.5
    plt.close("all")


@pytest.mark.parametrize("key", ["scmcs", "scmnmf"])
def test_results_and_models_of_version_1_say_that_they_have_no_tree(key):
    mdata = md.read_h5mu(SAVED / "results.h5mu")
    getattr(mf.tl, key)(mdata, model=getattr(mf, key.upper()).load(SAVED / key), key_added="mapped")
    for name in (key, "mapped"):
        with pytest.raises(ValueError, match="has no tree"):
            mf.tl.recut(mdata, 2, key=name)
