import matplotlib.pyplot as plt
import mudata as md
import pytest

import mufacet as mf
from mufacet.__main__ import main


def test_a_named_file_gives_a_result_and_a_figure_and_is_left_alone(tmp_path):
    file = tmp_path / "my counts.h5mu"
    mf.datasets.simulate(200, n_peaks=0, n_types=3, n_states=1, n_batches=2).write(file)
    before = file.read_bytes()
    main([str(file), "--output", str(tmp_path / "out"), "--n-clusters", "3", "--batch-key", "batch"])
    obs = md.read_h5mu(tmp_path / "out" / "result.h5mu").obs
    for key in ("scmcs", "scmnmf"):
        assert mf.metrics.ari(obs["cell_type"], obs[key]) > 0.9
    assert "facet_1" in obs
    assert plt.imread(tmp_path / "out" / "clusterings.png").std() > 0.05
    assert file.read_bytes() == before


@pytest.mark.parametrize(
    ("name", "message"),
    [("absent.h5mu", "there is no file"), ("result.h5mu", "would replace"), ("text.h5mu", "error:")],
)
def test_a_wrong_file_gets_a_message_and_no_traceback(tmp_path, capsys, name, message):
    for existing in ("result.h5mu", "text.h5mu"):
        (tmp_path / existing).write_text("not counts")
    with pytest.raises(SystemExit) as stop:
        main([str(tmp_path / name), "--output", str(tmp_path)])
    assert stop.value.code != 0
    assert message in capsys.readouterr().err
    assert (tmp_path / "result.h5mu").read_text() == "not counts"
