"""Weights by cell and sample, missing modalities, and what the user is told, from counts to the joint space."""

import warnings
from dataclasses import replace

import anndata as ad
import mudata as md
import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.neighbors import NearestNeighbors

import mufacet as mf
from mufacet._data.chunk import Chunk, Counts
from mufacet._embedding.findings import batch_findings
from mufacet._embedding.joint import JointSpace

TYPES = np.repeat(np.arange(4), 150)
EVERY_THIRD = np.arange(len(TYPES)) % 3 == 0


def planted(types, kind, *, depth=1000, seed=0):
    """Give Poisson counts in which each type raises its own features."""
    n_features, share = {"rna": (300, 0.1), "adt": (24, 0.3)}[kind]
    rng = np.random.default_rng(seed)
    rates = np.exp(rng.normal(0, 1, n_features) + 1.5 * (rng.random((6, n_features)) < share))
    rates /= rates.sum(1, keepdims=True)
    return rng.poisson(rates[types] * np.reshape(depth, (-1, 1)) * rng.lognormal(0, 0.3, (len(types), 1)))


def failed(counts, rows):
    """Replace some cells' counts by draws from the mean profile."""
    return np.where(rows[:, None], np.random.default_rng(0).poisson(counts.mean(0), counts.shape), counts)


def chunk(rna, adt, batch=None):
    matrices = {"rna": rna, "adt": adt}
    cells = Chunk.plain({k: Counts.complete(sparse.csr_matrix(x, dtype="f4"), k) for k, x in matrices.items()})
    return cells if batch is None else replace(cells, groups=batch[:, None].astype(int), n_levels=(batch.max() + 1,))


def fitted(cells, shares=None):
    joint = JointSpace({name: name for name in cells.counts})
    return joint, joint.fit_placement(joint.fit_scores(cells, 0), cells, 0, shares)


def neighbors(points):
    return NearestNeighbors(n_neighbors=15).fit(points).kneighbors(return_distance=False)


def purity(points, types=TYPES):
    return (types[neighbors(points)] == types[:, None]).mean()


def mixing(points, marked):
    """Give the share of unmarked cells among the marked ones' neighbours, over their share of all cells."""
    return (~marked[neighbors(points)[marked]]).mean() / (~marked).mean()


@pytest.mark.parametrize("seed", range(3))
def test_a_modality_counts_most_where_it_alone_tells_types_apart(seed):
    rna, adt = planted(np.array([0, 0, 1, 2])[TYPES], "rna", seed=seed), planted(TYPES.clip(max=2), "adt", seed=seed)
    joint, placed = fitted(chunk(rna, adt))
    np.testing.assert_allclose(placed.weights.sum(1), 1, atol=1e-5)
    assert placed.weights[TYPES < 2, 1].mean() > placed.weights[TYPES >= 2, 1].mean() + 0.2
    assert purity(placed.points) >= purity(placed.corrected) > 0.85

    def scatter(points, kind):
        return points[kind == TYPES, : joint.widths[0]].var(0).sum()

    # The genes say nothing of the first two types, so their noise is damped there and nowhere else.
    assert scatter(placed.points, 0) < 0.6 * scatter(placed.corrected, 0)
    assert scatter(placed.points, 3) > 0.9 * scatter(placed.corrected, 3)


@pytest.mark.parametrize("kind", ["rna", "adt"])
def test_a_modality_that_is_shallow_in_some_cells_gives_way_there(kind):
    shallow = np.arange(len(TYPES)) % 10 == 0
    counts = {k: planted(TYPES, k, depth=np.where(shallow & (k == kind), 15, 1000)) for k in ("rna", "adt")}
    _, placed = fitted(chunk(**counts))
    weights = placed.weights[:, list(counts).index(kind)]
    assert weights[shallow].mean() < weights[~shallow].mean() / 2

    def error(points):
        means = torch.stack([points[~shallow & (t == TYPES)].mean(0) for t in range(4)])
        return (points - means[TYPES])[shallow].square().mean()

    assert error(placed.points) < 0.8 * error(placed.corrected)


def test_a_type_that_is_shallow_by_nature_keeps_its_weight():
    _, placed = fitted(chunk(planted(TYPES, "rna", depth=np.where(TYPES == 0, 60, 1000)), planted(TYPES, "adt")))
    assert placed.weights[TYPES == 0, 0].mean() > placed.weights[TYPES > 0, 0].mean() / 2


def test_a_rare_type_that_one_modality_shows_stays_apart():
    types = np.where(np.arange(len(TYPES)) < 8, 4, TYPES)
    _, placed = fitted(chunk(planted(types, "rna"), planted(TYPES, "adt")), {"rna": 1, "adt": 1})
    assert (torch.cdist(placed.points[:8], placed.points).argsort()[:, :8] < 8).all()


def test_a_type_with_few_counts_and_genes_of_its_own_stays_apart():
    # As platelets may, they have a tenth of the RNA, and the antibodies of a common type.
    rna = planted(TYPES, "rna")
    rna[:15] = np.random.default_rng(0).poisson(np.where(np.arange(300) < 30, 3, 0.07), (15, 300))
    _, placed = fitted(chunk(rna, planted(TYPES, "adt")))
    assert (neighbors(placed.points)[:15, :10] < 15).all()


@pytest.mark.parametrize("kind", ["rna", "adt"])
def test_a_modality_that_failed_in_one_sample_is_set_aside_there(kind):
    counts = {k: planted(TYPES, k) for k in ("rna", "adt")}
    counts[kind] = failed(counts[kind], EVERY_THIRD)
    cells = chunk(**counts, batch=EVERY_THIRD * 1)
    joint, placed = fitted(cells)
    found = batch_findings(joint, {"lane": ["a", "b"]})
    assert found.to_numpy().tolist() == [["lane", "b", kind, "modality set aside"]]
    assert not placed.weights[EVERY_THIRD, list(counts).index(kind)].any()
    assert mixing(placed.points, EVERY_THIRD) > 0.8
    assert purity(placed.points) > 0.99
    assert fitted(cells, {"rna": 1, "adt": 1})[1].weights.min() > 0


def test_a_failed_sample_of_a_query_is_set_aside_too():
    rna, adt = planted(TYPES, "rna"), failed(planted(TYPES, "adt"), EVERY_THIRD)
    joint, reference = fitted(chunk(rna[~EVERY_THIRD], adt[~EVERY_THIRD]))
    query = chunk(rna[EVERY_THIRD], adt[EVERY_THIRD], np.zeros(EVERY_THIRD.sum(), int))
    placed = joint.adapted(query).place(joint.scores(query), query)
    assert not placed.weights[:, 1].any()
    assert (TYPES[~EVERY_THIRD][torch.cdist(placed.points, reference.points).argmin(1)] == TYPES[EVERY_THIRD]).all()


@pytest.mark.parametrize("depth", [60, 1000])
def test_a_sorted_or_shallow_library_has_not_failed(depth):
    batch = np.where((TYPES == 1) & ~EVERY_THIRD, 2, np.arange(len(TYPES)) % 2)
    adt = planted(TYPES, "adt", depth=np.where(batch == 1, 200, 1000))
    joint, placed = fitted(chunk(planted(TYPES, "rna", depth=depth), adt, batch))
    assert joint.samples.trust.min() > 0.5
    assert purity(placed.points) > 0.98


@pytest.mark.parametrize("named", [True, False], ids=["as a batch", "with no batch"])
def test_cells_that_lack_a_modality_mix_with_the_rest(named):
    adt = planted(TYPES, "adt") * ~EVERY_THIRD[:, None]
    _, placed = fitted(chunk(planted(TYPES, "rna"), adt, EVERY_THIRD * 1 if named else None))
    assert mixing(placed.corrected, EVERY_THIRD) < 0.6
    assert mixing(placed.points, EVERY_THIRD) > 0.85
    assert purity(placed.points) > 0.99
    assert (placed.weights[EVERY_THIRD] == torch.tensor([1.0, 0.0])).all()


def test_a_cell_is_placed_alike_alone_and_after_loading():
    batch = np.arange(len(TYPES)) % 3
    adt = failed(planted(TYPES, "adt"), batch == 1) * (np.arange(len(TYPES)) % 7 > 0)[:, None]
    cells = chunk(planted(TYPES, "rna"), adt, batch)
    joint, placed = fitted(cells)
    restored = JointSpace({"rna": "rna", "adt": "adt"})
    restored.load_state_dict(joint.state_dict())
    for row in range(4):
        one = cells.take(np.array([row]))
        for alone, together in zip(restored.place(restored.scores(one), one), placed, strict=True):
            torch.testing.assert_close(alone[0], together[row], atol=1e-4, rtol=0)


def test_a_modality_with_no_signal_is_warned_of_unless_its_weight_was_given():
    cells = chunk(planted(TYPES, "rna"), planted(0 * TYPES, "adt", depth=30))
    with pytest.warns(UserWarning, match="'adt' has next to no weight.*rests on 'rna' alone"):
        fitted(cells)
    with warnings.catch_warnings(action="error"):
        assert not fitted(cells, {"rna": 1, "adt": 0})[1].weights[:, 1].round(decimals=6).any()


def study(rows=slice(None), **obs):
    counts = {"rna": planted(TYPES, "rna"), "adt": failed(planted(TYPES, "adt"), EVERY_THIRD)}
    parts = {name: ad.AnnData(x[rows].astype("f4")) for name, x in counts.items()}
    for name, part in parts.items():
        part.var_names = name + part.var_names
    mdata = md.MuData(parts)
    for column, values in obs.items():
        mdata.obs[column] = values[rows]
    return mdata


@pytest.mark.parametrize(("key", "options"), [("scmcs", {"max_epochs": 2}), ("scmnmf", {"n_factors": 6})])
def test_a_failed_sample_is_named_and_recorded(key, options):
    mdata = study(lane=np.where(EVERY_THIRD, "bad", "good"))
    with pytest.warns(UserWarning, match=r"In 'bad' of obs\['lane'\], 'adt' does not follow"):
        model = getattr(mf.tl, key)(mdata, batch_key="lane", n_clusters=4, progress_bar=False, **options)
    assert mdata.uns[key]["batch_findings"].to_numpy().tolist() == [["lane", "bad", "adt", "modality set aside"]]
    assert mf.metrics.ari(TYPES, mdata.obs[key]) > 0.95

    query = study(slice(0, None, 2), lane=np.where(EVERY_THIRD, "worse", "fine"))
    with pytest.warns(UserWarning, match=r"In 'worse' of obs\['lane'\], 'adt' does not follow"):
        getattr(mf.tl, key)(query, model=model)
    assert mf.metrics.ari(TYPES[::2], query.obs[key]) > 0.95


def test_the_weights_are_stored_mapped_saved_and_plotted(tmp_path):
    mdata = study(~EVERY_THIRD, kind=TYPES.astype(str))
    model = mf.tl.scmcs(mdata, max_epochs=2, progress_bar=False)
    weights = mdata.obsm["scmcs_modality_weights"]
    assert list(weights) == ["rna", "adt"]
    assert weights.index.equals(mdata.obs_names)
    np.testing.assert_allclose(weights.sum(axis=1), 1, atol=1e-5)

    model.save(tmp_path)
    query = mdata[::-1].copy()
    mf.tl.scmcs(query, model=mf.SCMCS.load(tmp_path), key_added="again")
    np.testing.assert_allclose(query.obsm["again_modality_weights"].loc[weights.index], weights, atol=1e-3)

    bars = mf.pl.modality_weights(mdata, groupby="kind", show=False).patches
    expected = weights.groupby(mdata.obs["kind"]).mean().to_numpy().T.ravel()
    np.testing.assert_allclose([bar.get_width() for bar in bars], expected, atol=1e-6)
