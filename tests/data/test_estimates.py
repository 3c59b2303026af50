"""Estimates free of the batch effect and of antibody background, and decoders that cost nothing until they are used."""

import anndata as ad
import mudata as md
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.sparse import csr_matrix

import mufacet as mf
from mufacet._imputation.background import Background
from mufacet._imputation.imputer import Imputer
from mufacet._imputation.poisson import poisson_regression

pytestmark = pytest.mark.filterwarnings("ignore")
N_CELLS, N_MARKERS, N_ANTIBODIES = 600, 6, 20


def stain(rng, types, levels):
    """Give background and signal: six markers of one type each, one antigen on all cells, and none for the rest."""
    signal = np.zeros((len(types), N_ANTIBODIES))
    signal[:, :N_MARKERS], signal[:, N_MARKERS] = 400 * (types[:, None] == np.arange(N_MARKERS) % 3), 900
    background = levels * rng.lognormal(0, 0.3, (len(types), 1)) * rng.lognormal(0, 0.2, signal.shape)
    return background, signal * rng.lognormal(0, 0.3, signal.shape)


@pytest.fixture(scope="module")
def planted():
    rng = np.random.default_rng(0)
    types, batch = rng.integers(3, size=N_CELLS), np.arange(N_CELLS) % 2
    rates = np.exp(rng.normal(size=150) + 1.5 * (rng.random((3, 150)) < 0.2))
    # Cells by batches by genes: each cell as it would be in either batch.
    shares = rates[types][:, None] * np.exp(rng.normal(0, 0.4, (2, 150)))
    shares /= shares.sum(2, keepdims=True)
    background, signal = stain(rng, types, rng.lognormal(2.5, 0.5, N_ANTIBODIES) * (1 + batch[:, None]))
    counts = {"rna": rng.poisson(2000 * shares[np.arange(N_CELLS), batch]), "adt": rng.poisson(background + signal)}
    mdata = md.MuData({name: ad.AnnData(csr_matrix(x, dtype=np.float32)) for name, x in counts.items()})
    mdata.obs["batch"] = batch
    return mdata, shares, background, signal


@pytest.fixture(scope="module")
def model(planted, fit):
    return fit(planted[0], batch_key="batch")


@pytest.mark.parametrize("target", [0, "1", [0, 1]])
def test_cells_are_estimated_as_they_would_be_in_another_batch(planted, model, target):
    expected = 1e4 * planted[1][:, np.atleast_1d(target).astype(int)].mean(1)
    moved, plain = (model.get_imputed("rna", library_size=1e4, transform_batch=batch) for batch in (target, None))
    groups = planted[0].obs["batch"].to_numpy() + 2 * planted[3][:, :3].argmax(1)
    ratios = ((table / expected).groupby(groups).mean() for table in (moved, plain))
    error, batch_effect = (np.abs(np.log(ratio.to_numpy())).mean() for ratio in ratios)
    assert error < 0.04
    assert error < 0.2 * batch_effect


def test_background_goes_and_signal_stays(planted, model):
    _, _, background, signal = planted
    clean = model.get_imputed("adt", remove_background=True).to_numpy()
    assert clean[signal == 0].mean() < 0.05 * background[signal == 0].mean()
    np.testing.assert_allclose(clean.mean(0)[: N_MARKERS + 1], signal.mean(0)[: N_MARKERS + 1], rtol=0.08)


def test_a_saved_model_a_layer_and_one_cell_agree(planted, model, tmp_path):
    mdata, options = planted[0].copy(), {"remove_background": True, "transform_batch": 1, "library_size": 1000}
    table = model.get_imputed("adt", **options)
    mf.tl.impute(mdata, model, **options)
    np.testing.assert_allclose(mdata["adt"].layers["imputed"], table, rtol=1e-3, atol=1e-3)
    model.save(tmp_path)
    alone = type(model).load(tmp_path).get_imputed("adt", mdata=mdata[:1].copy(), **options)
    np.testing.assert_allclose(alone, table[:1], rtol=0.05, atol=0.5)


def test_options_that_cannot_apply_are_refused(planted, model, fit, mdata):
    with pytest.raises(ValueError, match="must name training batches: '0', '1'"):
        model.get_imputed("rna", transform_batch="2")
    with pytest.raises(ValueError, match="applies to antibody counts"):
        model.get_imputed("rna", remove_background=True)
    with pytest.raises(ValueError, match="trained with batch_key"):
        mf.tl.impute(mdata, fit(mdata), transform_batch="0")
    assert "imputed" not in mdata.uns


@pytest.mark.parametrize("anchor", ["isotypes", "soup"])
def test_isotypes_or_empty_droplets_save_a_panel_that_is_on_all_cells(anchor):
    rng, levels = np.random.default_rng(0), torch.tensor([10.0, 20, 15, 12, 8])
    signal = torch.tensor([2900.0, 2700, 2800, 0, 0])
    counts = (levels + signal) * torch.tensor(rng.lognormal(0, 0.2, (500, 5)), dtype=torch.float32)
    batch, nothing = torch.zeros(500, dtype=torch.long), torch.zeros(5, dtype=torch.bool)
    known = (signal == 0, None) if anchor == "isotypes" else (nothing, levels)
    clean, blind = (Background().fit(counts, batch, 1, *given)(counts, batch) for given in (known, (nothing, None)))
    np.testing.assert_allclose(clean.mean(0), signal, rtol=0.12, atol=0.5)
    assert blind.mean(0)[0] < 0.5 * signal[0]


def test_decoders_are_solved_for_once_and_only_when_asked(mdata, fit, monkeypatch):
    calls, solve = [], Imputer.fit
    monkeypatch.setattr(Imputer, "fit", lambda *arguments: calls.append(solve(*arguments)))
    model = fit(mdata)
    model.predict(mdata[:20].copy())
    assert not calls
    pd.testing.assert_frame_equal(model.get_imputed("rna"), model.get_imputed("rna"))
    assert len(calls) == 1


def test_a_feature_that_varies_by_noise_alone_gets_the_stronger_ridge():
    rng = np.random.default_rng(0)
    basis = torch.tensor(np.column_stack([np.ones(300), rng.normal(0, 0.3, (300, 20))]))
    counts = torch.tensor(rng.poisson(np.exp(basis[:, 1:] @ (rng.normal(0, 0.7, (20, 200)) * (np.arange(200) < 100)))))
    arguments = basis, torch.ones(300, 1).double(), basis.T @ counts.double(), torch.tensor([0.0] + [1.0] * 20).double()
    chosen, weak = (poisson_regression(*arguments, *given)[0][1:].square().mean(0) for given in ((), ((2,),)))
    assert chosen[100:].mean() < 0.6 * weak[100:].mean()
    assert chosen[:100].mean() > 0.9 * weak[:100].mean()
