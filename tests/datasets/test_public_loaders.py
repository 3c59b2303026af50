import shutil

import mudata as md
import pandas as pd
import pytest

import mufacet as mf


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch):
    def refuse(url, *args, **kwargs):
        raise LookupError(url)

    monkeypatch.setattr("pooch.core.stream_download", refuse)


@pytest.mark.parametrize("name", ["snare_adbrain", "pbmc_stim_adt", "pbmc_10x10k_4000g"])
def test_a_filled_cache_gives_the_converted_file(shared_data, tmp_path, monkeypatch, name):
    shutil.copytree(shared_data / "upstream" / name, tmp_path / name)
    monkeypatch.setenv("MUFACET_CACHE", str(tmp_path))
    loaded, expected = getattr(mf.datasets, name)(), md.read_h5mu(shared_data / f"{name}.h5mu")
    pd.testing.assert_frame_equal(loaded.obs, expected.obs, check_like=True, check_index_type=False)
    # The example is skipped as a doctest, since it would download.
    assert str(loaded.shape) in getattr(mf.datasets, name).__doc__
    assert list(loaded.mod) == list(expected.mod)
    for modality, adata in loaded.mod.items():
        assert list(adata.var_names) == list(expected[modality].var_names)
        assert (adata.X.format, adata.X.dtype) == ("csr", "float32")
        assert (adata.X != expected[modality].X).nnz == 0


def test_a_damaged_file_is_fetched_again(tmp_path):
    (tmp_path / "snare_adbrain").mkdir()
    (tmp_path / "snare_adbrain" / "GxC1.npz").write_text("cut short")
    with pytest.raises(LookupError, match=r"/scMoMaT/dbd954de\w+/data/real/MOp_5batches/GxC1\.npz$"):
        mf.datasets.snare_adbrain(cache_dir=tmp_path)
