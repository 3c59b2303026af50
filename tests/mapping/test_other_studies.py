"""Both models on queries whose genes, depth, modalities and types are not the reference's."""

import json
import logging

import anndata as ad
import matplotlib.pyplot as plt
import mudata as md
import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_matrix
from sklearn.metrics import roc_auc_score

import mufacet as mf

pytestmark = pytest.mark.filterwarnings("ignore")

N_GENES, KNOWN = 400, 4
RNG = np.random.default_rng(0)
RATES = np.exp(RNG.normal(0, 1, N_GENES) + 1.6 * (RNG.random((KNOWN + 1, N_GENES)) < 0.1))
GAINS = np.exp(RNG.normal(0, 1, (2, N_GENES)))
LABEL = "predicted_cell_type"


def study(types, gains=1, depth=600, seed=1, rates=RATES):
    rng, types = np.random.default_rng(seed), np.asarray(types)
    expected = rates[types] * gains
    counts = rng.poisson(expected / expected.sum(1, keepdims=True) * depth * rng.lognormal(0, 0.3, (len(types), 1)))
    obs = pd.DataFrame({"cell_type": types.astype(str)}, index=[f"s{seed}_{i:03d}" for i in range(len(types))])
    return ad.AnnData(
        csr_matrix(counts, dtype="f4"), obs=obs, var=pd.DataFrame(index=[f"g{j}" for j in range(N_GENES)])
    )


@pytest.fixture(scope="module", params=["scmcs", "scmnmf"])
def model(request):
    options = {"scmcs": {"max_epochs": 15}, "scmnmf": {"n_factors": 6}}[request.param]
    reference = study(np.arange(500) % KNOWN, seed=0)
    return getattr(mf.tl, request.param)(reference, n_clusters=KNOWN, progress_bar=False, **options)


def accuracy(query):
    return np.mean(query.obs[LABEL].astype(str) == query.obs["cell_type"])


def test_another_study_with_a_quarter_of_the_genes_is_labelled_and_its_drift_measured(model):
    query = study(np.arange(300) % KNOWN, GAINS[0], depth=1000)[:, :110].copy()
    mf.tl.transfer_labels(query, model, "cell_type")
    assert accuracy(query) > 0.97
    assert query.uns["predicted"]["drift"]["rna"] == pytest.approx(1, abs=0.3)
    assert (query.obs[f"{LABEL}_novelty"] < 0.1).mean() > 0.9


def test_each_batch_of_a_query_is_adapted_though_the_reference_had_none(model):
    types, batch = np.arange(320) % KNOWN, np.arange(320) // 160
    query = study(types, GAINS[batch])
    query.obs["lab"] = batch.astype(str)

    def gap(**options):
        means = pd.DataFrame(model.get_latent_representation(query, **options)).groupby([batch, types]).mean()
        return np.linalg.norm(means.loc[0] - means.loc[1]) / np.linalg.norm(means - means.mean())

    assert gap(batch_key="lab") < min(0.5 * gap(), 0.2)


@pytest.mark.parametrize("n_cells", [1, 10, 150])
def test_one_sorted_type_or_one_cell_is_not_pulled_over_the_others(model, n_cells):
    query = study([2] * n_cells, GAINS[1] ** 0.7)
    mf.tl.transfer_labels(query, model, "cell_type")
    assert accuracy(query) == 1


def test_one_dominant_gene_in_half_the_cells_makes_none_unknown(model):
    query = study(np.arange(200) % KNOWN)
    counts = query.X.toarray()
    counts[:100, 0] = 4 * counts[:100].sum(1)
    query.X = csr_matrix(counts)
    mf.tl.transfer_labels(query, model, "cell_type")
    assert accuracy(query) > 0.97


def test_cells_of_the_same_study_are_taken_as_they_are(model):
    query = study(np.arange(200) % KNOWN)
    whole, part = (model.get_latent_representation(cells) for cells in (query, query[::KNOWN].copy()))
    np.testing.assert_allclose(part, whole[::KNOWN], atol=1e-3)


@pytest.mark.parametrize("gains", [1, GAINS[0]], ids=["same study", "other study"])
def test_a_new_type_gets_no_label_and_the_call_says_so(model, gains, caplog):
    query = study(np.arange(400) % (KNOWN + 1), gains)
    with caplog.at_level(logging.WARNING, "mufacet"):
        mf.tl.transfer_labels(query, model, "cell_type")
    is_new = query.obs["cell_type"] == str(KNOWN)
    assert roc_auc_score(is_new, query.obs[f"{LABEL}_novelty"]) > 0.99
    assert query.obs[LABEL].isna().equals(is_new.rename(LABEL))
    assert query.obs[f"{LABEL}_confidence"][is_new].max() < 0.05
    assert query.uns["predicted"]["n_unknown"][LABEL] == 80
    assert "80 of 400 cells are evidently of no type" in caplog.text
    mf.tl.transfer_labels(query, model, "cell_type", max_novelty=1)
    assert query.obs[LABEL].notna().all()


def test_another_tissue_is_sure_of_no_label_or_cluster(model):
    query = study(np.arange(200) % KNOWN, rates=RATES[:, np.random.default_rng(0).permutation(N_GENES)])
    table = model.predict(query, labels="cell_type")
    assert table["cell_type"].isna().mean() > 0.95
    assert table[f"{model.key_}_confidence"].max() < 0.2


def test_a_type_that_has_no_labels_in_the_reference_is_new(model):
    reference, query = model.adata, study(np.arange(200) % KNOWN)
    reference.obs["some"] = reference.obs["cell_type"].where(reference.obs["cell_type"] != "0")
    mf.tl.transfer_labels(query, model, "some")
    assert query.obs["predicted_some"].isna().tolist() == (query.obs["cell_type"] == "0").tolist()


def test_confidence_is_the_chance_of_being_right_when_little_is_measured(model):
    query = study(np.arange(1200) % KNOWN, depth=40)[:, :110].copy()
    mf.tl.transfer_labels(query, model, "cell_type")
    right, confidence = query.obs[LABEL].astype(str) == query.obs["cell_type"], query.obs[f"{LABEL}_confidence"]
    assert 0.4 < right.mean() < 0.9
    assert confidence.mean() == pytest.approx(right.mean(), abs=0.1)
    assert right[confidence > 0.9].mean() > 0.9


def test_types_that_only_proteins_part_are_not_sure_from_rna():
    types = np.arange(480) % 3
    proteins = np.random.default_rng(0).poisson(20 + 200 * (np.arange(12) % 3 == types[:, None]))
    rna = study(np.minimum(types, 1), seed=0)
    adt = ad.AnnData(csr_matrix(proteins, dtype="f4"), obs=rna.obs[[]], var=pd.DataFrame(index=list("ABCDEFGHIJKL")))
    cells = md.MuData({"rna": rna, "adt": adt})
    cells.obs["kind"] = types.astype(str)
    model = mf.tl.scmcs(cells[:360].copy(), n_clusters=3, max_epochs=15, progress_bar=False)
    whole, alone = (model.predict(query[360:].copy(), labels="kind") for query in (cells, rna))
    for column in ("kind_confidence", "scmcs_confidence"):
        assert (whole[column] > 0.9).mean() > 0.95
        assert (alone[column][types[360:] == 0] > 0.9).mean() > 0.9
        assert (alone[column][types[360:] > 0] > 0.9).mean() < 0.1


def test_a_saved_model_does_the_same_and_holds_no_barcodes(model, tmp_path):
    model.save(tmp_path / "atlas", labels="cell_type")
    live, saved = (study(np.arange(200) % (KNOWN + 1), GAINS[0]) for _ in range(2))
    mf.tl.transfer_labels(live, model, "cell_type")
    mf.tl.transfer_labels(saved, type(model).load(tmp_path / "atlas"), "cell_type")
    pd.testing.assert_frame_equal(live.obs, saved.obs, atol=1e-4)
    assert not any(b"s0_00" in file.read_bytes() for file in (tmp_path / "atlas").iterdir())
    assert json.loads((tmp_path / "atlas" / "model.json").read_text())["data_file"] is None


def test_the_plot_shows_labels_confidence_and_unknown_cells_after_a_round_trip(model, tmp_path):
    query = study(np.arange(200) % (KNOWN + 1))
    mf.tl.transfer_labels(query, model, "cell_type")
    query.write(tmp_path / "query.h5ad")
    reference, labels, confidence = mf.pl.mapping(ad.read_h5ad(tmp_path / "query.h5ad"), show=False)
    assert [len(drawn.get_offsets()) for drawn in labels.collections] == [500, 160, 40]
    assert [text.get_text() for text in labels.get_legend().get_texts()] == [*"0123", "unknown (40)"]
    np.testing.assert_allclose(
        np.sort(confidence.collections[1].get_array()), np.sort(query.obs[f"{LABEL}_confidence"])
    )
    # Each labelled cell lies on reference cells of its own colour.
    known, placed = reference.collections[0], labels.collections[1]
    nearest = np.linalg.norm(placed.get_offsets()[:, None] - known.get_offsets(), axis=2).argmin(1)
    assert (known.get_facecolors()[nearest] == placed.get_facecolors()).all(1).mean() > 0.95
    with pytest.raises(KeyError, match="was not transferred"):
        mf.pl.mapping(query, "state")
    plt.close("all")
