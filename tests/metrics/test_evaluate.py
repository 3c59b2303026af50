import numpy as np
import pytest

import mufacet as mf


@pytest.fixture
def clustered():
    mdata = mf.datasets.simulate(200, n_peaks=0, n_batches=2)
    mdata.obs["facet_1"], mdata.obs["facet_2"] = mdata.obs["cell_type"], mdata.obs["state"]
    mdata.obsm["X_facet_1"] = mdata["adt"].X.log1p().toarray()
    mdata.uns["facet"] = {"params": {}}
    return mdata


def test_stored_clusterings_are_scored_against_each_label(clustered):
    table = mf.tl.evaluate(clustered, labels=["cell_type", "state"], batch_key="batch")
    assert table.set_index(["clustering", "label"])["ari"].round().tolist() == [1, 0, 0, 1]
    points, obs = clustered.obsm["X_facet_1"], clustered.obs
    assert table["silhouette"][0] == pytest.approx(mf.metrics.silhouette(points, obs["cell_type"]))
    assert table["batch_mixing"][1] == pytest.approx(mf.metrics.batch_mixing(points, obs["batch"], obs["state"]))
    assert table["dunn"].isna().tolist() == [False, False, True, True]


def test_without_labels_clusterings_meet_one_another(clustered):
    assert mf.tl.evaluate(clustered)[["clustering", "label"]].to_numpy().tolist() == [
        ["facet_1", "facet_2"],
        ["facet_2", "facet_1"],
    ]


def test_unlabeled_cells_do_not_count(clustered):
    clustered.obs["some"] = clustered.obs["cell_type"].mask(np.arange(200) < 50)
    assert mf.tl.evaluate(clustered, clusterings="facet_1", labels="some")["accuracy"].item() == 1
