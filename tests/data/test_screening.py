"""Barcodes that are no cells and features that are no biology are set aside, and nothing else is."""

import anndata as ad
import mudata as md
import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_matrix

import mufacet as mf
from mufacet._data.chunk import Counts
from mufacet._data.reading import read_dataset
from mufacet._embedding.features import usable_counts

pytestmark = pytest.mark.filterwarnings("ignore")


def drawn(rng, profiles, depths):
    return rng.poisson(profiles / profiles.sum(-1, keepdims=True) * np.asarray(depths)[:, None])


def study(**matrices):
    parts = {name: ad.AnnData(csr_matrix(np.asarray(x), dtype=np.float32)) for name, x in matrices.items()}
    for name, adata in parts.items():
        adata.var_names = [f"{name}{i}" for i in range(adata.n_vars)]
    return md.MuData(parts)


def is_kept(data, **options):
    dataset = read_dataset(data, drop_empty=True, **options)
    return dataset.to_user_order(np.ones(dataset.n_cells, bool))


@pytest.fixture(params=[0, 1])
def rng(request):
    return np.random.default_rng(request.param)


@pytest.fixture
def types(rng):
    return np.exp(rng.normal(0, 1.2, 300) + 2 * (rng.random((5, 300)) < 0.08))


@pytest.mark.parametrize("soup_depth", [5, 60, 300])
def test_empty_droplets_go_and_shallow_cells_among_them_stay(rng, types, soup_depth):
    cells = drawn(
        rng, types[rng.integers(5, size=600)], np.repeat([5000, 300], [500, 100]) * rng.lognormal(0, 0.3, 600)
    )
    droplets = drawn(rng, types.mean(0), soup_depth * rng.lognormal(0, 0.5, 3000))
    kept = is_kept(study(rna=np.vstack([cells, droplets])))
    assert kept[:500].all()
    assert kept[500:600].mean() > 0.95
    assert kept[600:].mean() < 0.01


def test_droplets_of_a_few_molecules_go_although_some_hold_a_rare_types_gene(rng):
    profiles = np.hstack([np.tile(rng.lognormal(0, 2, 300), (6, 1)), np.kron(np.eye(6), rng.lognormal(4, 1, 10))])
    profiles /= profiles.sum(1, keepdims=True)
    kinds = rng.choice(6, 600, p=[0.6, 0.3, 0.04, 0.02, 0.02, 0.02])
    cells = drawn(rng, profiles[kinds], 2000 * rng.lognormal(0, 0.4, 600))
    droplets = drawn(rng, profiles[kinds].mean(0), rng.lognormal(2, 0.7, 12_000))
    kept = is_kept(study(rna=np.vstack([cells, droplets])))
    assert kept[:600].all()
    assert kept[600:].mean() < 0.01


@pytest.mark.parametrize("shallow", ["all types", "one type", "one cloud", "a minority of its own type"])
def test_real_cells_stay_however_many_are_shallow(rng, types, shallow):
    deep, low = {
        "all types": (rng.integers(5, size=400), rng.integers(5, size=900)),
        "one type": (rng.integers(5, size=400), np.zeros(900, int)),
        "one cloud": (np.zeros(400, int), np.zeros(900, int)),
        "a minority of its own type": (rng.integers(1, 5, size=400), np.zeros(200, int)),
    }[shallow]
    depths = np.repeat([4000, 300], [len(deep), len(low)]) * rng.lognormal(0, 0.3, len(deep) + len(low))
    assert is_kept(study(rna=drawn(rng, types[np.r_[deep, low]], depths))).all()


def test_a_barcode_that_is_a_cell_in_another_modality_stays(rng, types):
    kinds = rng.integers(5, size=1000)
    rna = np.vstack([drawn(rng, types[kinds[:300]], [5000] * 300), drawn(rng, types.mean(0), [20] * 700)])
    atac = drawn(rng, types[kinds], np.repeat([3000, 15], [350, 650]))
    np.testing.assert_array_equal(is_kept(study(rna=rna, atac=atac)), np.arange(1000) < 350)


def test_barcodes_that_are_no_cells_get_no_cluster_unless_asked(rng, types, fit, method, caplog):
    cells, droplets = drawn(rng, types[rng.integers(3, size=150)], [3000] * 150), drawn(rng, types.mean(0), [15] * 400)
    data = study(rna=np.vstack([cells, droplets, np.zeros((1, 300))]))
    model = fit(data)
    np.testing.assert_array_equal(data.obs[method].isna(), np.arange(551) >= 150)
    assert data.uns[method]["set_aside"]["n_barcodes"] == 401
    assert "400 look like empty droplets" in caplog.text
    assert model.predict(data[::-1].copy())[method].isna().sum() == 401
    fit(data, drop_empty=False)
    assert data.obs[method].isna().sum() == 1


@pytest.fixture
def stained(rng, types):
    """Five types, of which each has one lineage marker that its genes agree with."""
    kinds = rng.integers(5, size=800)
    markers = rng.poisson(np.where(np.eye(5)[kinds], 400, 8) * rng.lognormal(0, 0.4, (800, 5)))
    return drawn(rng, types[kinds], [2000] * 800), np.hstack([markers, rng.poisson(20, (800, 6))])


def set_aside(data, **options):
    return read_dataset(data, find_controls=True, **options).schema.features["adt"].set_aside


@pytest.mark.parametrize("n_tags", [2, 4, 12])
def test_sample_tags_are_known_under_any_name_and_lineage_markers_are_not(rng, stained, n_tags):
    rna, adt = stained
    on = np.eye(n_tags)[rng.integers(n_tags, size=800)] + (rng.random((800, n_tags)) < 0.1 / n_tags)
    tags = rng.poisson(np.where(on, 500, 10) * rng.lognormal(0, 0.4, on.shape))
    assert set_aside(study(rna=rna, adt=adt)) == {}
    assert set_aside(study(rna=rna, adt=np.hstack([adt, tags]))) == {"sample tag": list(range(11, 11 + n_tags))}


def test_two_markers_that_divide_all_cells_between_them_are_not_tags(stained):
    rna, adt = stained
    halves = np.column_stack([adt[:, :2].sum(axis=1), adt[:, 2:5].sum(axis=1)])
    assert set_aside(study(rna=rna, adt=np.hstack([adt[:, 5:], halves]))) == {}
    assert set_aside(study(adt=np.hstack([adt, halves]))) == {}


def test_controls_are_known_by_name_and_can_be_kept(stained):
    data = study(rna=stained[0], adt=stained[1])
    real = ["CD4", "IgM", "IgGFc", "TIGIT", "CD45RO_isoform"]
    controls = ["IgG2a_control_TotalSeqB", "Mouse IgG2bkIsotype", "IgG1Kiso", "HTO-1", "Hashtag_2", "CMO301"]
    data["adt"].var_names = real + controls
    assert set_aside(data) == {"sample tag": [8, 9, 10], "isotype control": [5, 6, 7]}
    found = set_aside(data, keep_features=["hto_1", "*iso*"], exclude_features="CD4*")
    assert found == {"excluded": [0, 4], "sample tag": [9, 10], "isotype control": [5]}
    with pytest.raises(ValueError, match="matches no feature"):
        set_aside(data, exclude_features="MT-*")


def test_features_that_are_set_aside_change_no_result(rng, stained, fit, method):
    rna, adt = (part[:200] for part in stained)
    clean = study(rna=rna, adt=adt)
    soiled = study(rna=np.hstack([rna, rng.poisson(900, (200, 1))]), adt=np.hstack([adt, rng.poisson(900, (200, 1))]))
    fit(clean)
    model = fit(soiled, exclude_features=["rna300", "adt11"])
    assert mf.metrics.ari(clean.obs[method], soiled.obs[method]) > 0.99
    assert soiled.uns[method]["set_aside"]["features"]["feature"].tolist() == ["rna300", "adt11"]
    assert model.get_imputed("adt")["adt11"].mean() == pytest.approx(900, rel=0.05)


def test_a_modality_of_tags_alone_is_left_out(stained):
    data = study(rna=stained[0], adt=stained[1][:, :2])
    data["adt"].var_names = ["Hashtag1", "Hashtag2"]
    assert list(read_dataset(data, find_controls=True).kinds) == ["rna"]


def test_a_dominant_gene_is_capped_at_its_share_of_what_remains(rng):
    plain = rng.poisson(2, (20, 1000)).astype(np.float32)
    counts = np.hstack([plain, plain.sum(1, keepdims=True) * rng.choice([0.01, 4], (20, 1))]).astype(np.float32)
    capped = usable_counts(Counts.complete(csr_matrix(counts), "rna"), 0.05).dense().numpy()
    np.testing.assert_array_equal(capped[:, :-1], plain)
    np.testing.assert_allclose(capped[:, -1], np.minimum(counts[:, -1], plain.sum(1) * 0.05 / 0.95), rtol=0.02)


def test_an_antibody_that_is_zero_in_a_batch_is_named_and_can_be_kept(stained, caplog):
    data = study(adt=np.where((np.arange(800) < 400)[:, None] & (np.arange(11) == 7), 0, stained[1]))
    data.obs["sample"] = pd.Categorical(np.repeat(["first", "second"], 400))
    table = read_dataset(data, batch_key="sample").set_aside()["features"]
    assert table.to_numpy().tolist() == [["adt", "adt7", "not measured in batch first"]]
    assert "'adt7' are zero throughout the batches 'first'" in caplog.text
    assert read_dataset(data, batch_key="sample", keep_features="adt7").modalities["adt"].panels.all()
