"""The encoders that read counts: what they are trained on, that training helps, and when it ends."""

import numpy as np
import pytest
import torch
from scipy.sparse import csr_matrix

import mufacet as mf
from mufacet._data.chunk import Counts
from mufacet._scmcs import disturbance, encoder, training_plan
from mufacet._scmcs.restoration import COPIES_PER_STEP, restorations

pytestmark = pytest.mark.filterwarnings("ignore")


def test_disturbed_copies_keep_to_what_was_measured_and_spare_some_cells(monkeypatch):
    rng = np.random.default_rng(0)
    panels, panel = np.array([np.ones(50, bool), np.arange(50) < 30]), np.arange(40) % 2
    counts = Counts(csr_matrix(rng.poisson(4, (40, 50)) * panels[panel], dtype="f4"), "rna", panel, panels)
    rows, features = np.arange(2000) % 40, np.arange(5, 50)
    monkeypatch.setattr(disturbance, "DEPTHS", (1, 1))
    copies, drift = disturbance.disturb(counts, features, rows, rng)
    dense, measured, source = copies.matrix.toarray(), copies.panels[copies.panel], counts.matrix[rows].toarray()
    assert not dense[copies.measured][~measured[copies.measured]].any()
    assert not (measured & ~panels[panel[rows]])[copies.measured].any()
    assert (dense == dense.round()).all()
    spared = (drift == 0) & copies.measured
    assert spared.mean() == pytest.approx(disturbance.SPARED, abs=0.03)
    assert (dense == source * measured)[spared].mean() > 0.999
    change = np.log((dense + 0.5) / (source + 0.5))
    assert change[measured & (drift > 1.5)[:, None]].std() > 2 * change[measured & (drift < 0.4)[:, None]].std()


def test_an_encoder_starts_as_the_components_and_a_step_computes_what_a_query_gets(monkeypatch):
    monkeypatch.setattr(encoder, "MAX_READ", 50)
    mdata = mf.datasets.simulate(150, n_genes=80, n_peaks=0)
    mf.SCMCS.setup_mudata(mdata)
    model = mf.SCMCS(mdata)
    cells = model.dataset.sample(150, 0)
    module, scores, _ = model._starting_point(cells, torch.device("cpu"))
    for found, linear in zip(module.scores(cells, dict.fromkeys(cells.counts, np.ones(150))), scores):
        torch.testing.assert_close(found, linear)

    made = []
    monkeypatch.setattr(
        "mufacet._scmcs.restoration.disturb", lambda *a: made.append(disturbance.disturb(*a)) or made[-1]
    )
    restoration = restorations(module, cells, scores, 1, 0)["rna"]
    torch.manual_seed(0)
    for weights in restoration.parameters():
        torch.nn.init.normal_(weights, std=0.1)
    found = restoration.encoder.encode(module.joint.pcas["rna"], *made[0])[:COPIES_PER_STEP]
    expected = ((found - restoration.targets[0]).square() * restoration.weights[0]).sum()
    torch.testing.assert_close(restoration(torch.zeros(1, dtype=torch.long)), expected, rtol=1e-3, atol=0)
    trained_on, held_out = (
        {tuple(row) for row in part.flatten(0, 1).tolist()} for part in restoration.targets.split([1, 1])
    )
    assert not trained_on & held_out


def test_training_helps_cells_of_another_study_and_ends_when_the_held_out_loss_levels_off(monkeypatch):
    for name, steps in {"MIN_STEPS": 60, "PATIENCE_STEPS": 20, "COOL_DOWN_STEPS": 30}.items():
        monkeypatch.setattr(training_plan, name, steps)
    monkeypatch.setattr("mufacet._scmcs.stepper.COOL_DOWN_STEPS", 30)
    rna = mf.datasets.simulate(900, n_genes=300, n_peaks=0, n_proteins=0, n_types=8, n_states=1)["rna"]
    reference, clean, rng = rna[:700].copy(), rna[700:].copy(), np.random.default_rng(0)
    other = clean[:, ::3].copy()
    other.X = csr_matrix(rng.poisson(other.X.toarray() * rng.lognormal(0, 0.8, 100)), dtype="f4")

    def error(model):
        """Give the share of variance by which the disturbed cells miss their clean selves, with no adaptation."""
        wanted, found = (model._project(model.read(cells), None).embedding for cells in (clean, other))
        return np.square(found - wanted).sum() / np.square(wanted - wanted.mean(0)).sum()

    trained = mf.tl.scmcs(reference, progress_bar=False)
    untrained = mf.tl.scmcs(reference, lr=0, max_epochs=1, progress_bar=False)
    assert error(trained) < 0.93 * error(untrained)
    held_out = trained.history["validation_loss"].to_numpy().ravel()
    assert held_out[-1] < 0.97 * held_out[0]
    assert 60 <= 3 * len(held_out) < training_plan.MAX_STEPS


def test_a_given_number_of_epochs_is_trained_though_the_encoders_have_finished(monkeypatch):
    for name in ("MIN_STEPS", "PATIENCE_STEPS", "COOL_DOWN_STEPS"):
        monkeypatch.setattr(training_plan, name, 3)
    monkeypatch.setattr(training_plan, "MIN_IMPROVEMENT", 1)
    rna = mf.datasets.simulate(100, n_genes=60, n_peaks=0, n_proteins=0)["rna"]
    history = mf.tl.scmcs(rna, max_epochs=20, progress_bar=False).history
    assert len(history["train_loss"]) == 20
    assert history["validation_loss"].iloc[10:, 0].nunique() == 1 < history["validation_loss"].iloc[:8, 0].nunique()
    assert history["reconstruction_rna"].iloc[10:, 0].nunique() == 10
