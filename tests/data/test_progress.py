"""A default call shows one bar for the whole wait, and one line on what it found."""

import pytest

import mufacet as mf
from mufacet._runtime import progress

pytestmark = pytest.mark.filterwarnings("ignore")


def test_a_call_shows_one_bar_and_one_line(mdata, method, monkeypatch, capsys):
    bars, positions = [], []

    class Bar(progress.tqdm):
        def __init__(self, **options):
            super().__init__(**options)
            bars.append(self)

        def update(self, step):
            super().update(step)
            positions.append(self.n)

    monkeypatch.setattr(progress, "tqdm", Bar)
    brief = {"scmcs": {"max_epochs": 3}, "scmnmf": {"n_factors": 4}}[method]
    getattr(mf.tl, method)(mdata, n_clusters=3, exclude_features="gene_1", sample_size=100, **brief)
    assert len(bars) == 1
    assert positions == sorted(positions)
    assert (positions[0], positions[-1]) == (0, 100)
    assert len(set(positions)) > 5
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith("120 cells (rna ")
    assert line.endswith(f"3 clusters as asked, in obs[{method!r}]. Set aside: 1 feature.")


def test_a_quiet_call_prints_nothing(mdata, fit, capsys):
    fit(mdata)
    assert tuple(capsys.readouterr()) == ("", "")


def test_the_line_for_new_cells_describes_them_and_not_the_reference(mdata, fit, method, capsys):
    query = mdata["rna"].copy()
    getattr(mf.tl, method)(query, model=fit(mdata, exclude_features="gene_1"))
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith("120 cells (rna coverage 100%): ")
    assert line.endswith(f"of the reference, in obs[{method!r}].")
