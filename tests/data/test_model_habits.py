"""What a model sees of its data, and the habits of scvi-tools' users."""

import pickle

import numpy as np
import pytest
import scvi
import torch

import mufacet as mf
from mufacet._runtime.devices import resolve_device

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def model(_simulated, fit):
    return fit(_simulated.copy())


def test_a_model_sees_the_data_as_it_is_when_it_is_built(mdata, method):
    cls = getattr(mf, method.upper())
    cls.setup_mudata(mdata)
    mf.pp.select_features(mdata, n_top={"rna": 20})
    mdata["adt"].X = 2 * mdata["adt"].X
    for dataset in (cls(mdata).dataset, cls(mdata).dataset):
        assert dataset.schema.features["rna"].preferred.sum() == 20
        assert dataset.modalities["adt"].values.sum() == mdata["adt"].X.sum()


def test_a_call_sees_its_object_as_it_is_now(mdata, fit):
    model = fit(mdata)
    built = model.get_latent_representation()
    mdata["adt"].X = mdata["adt"].X[::-1]
    now = model.get_latent_representation(mdata)
    assert not np.allclose(now, built, atol=0.01)
    np.testing.assert_array_equal(now, model.get_latent_representation(mdata.copy()))
    np.testing.assert_array_equal(model.get_latent_representation(), built)


def test_the_global_seed_counts_where_none_is_given(mdata, fit, method, monkeypatch):
    def embedding(global_seed, **options):
        monkeypatch.setattr(scvi.settings, "_seed", global_seed)
        return fit(mdata, **options).get_latent_representation()

    first = embedding(1)
    assert mdata.uns[method]["params"]["random_state"] == 1
    np.testing.assert_array_equal(first, embedding(2, random_state=1))
    assert not np.array_equal(first, embedding(2))
    np.testing.assert_array_equal(embedding(1, random_state=0), embedding(None))


def test_latent_representation_takes_scvis_arguments(model, mdata):
    query = mdata[:50].copy()
    whole = model.get_latent_representation(query)
    found = model.get_latent_representation(adata=query, indices=[7, 3], batch_size=16)
    np.testing.assert_allclose(found, whole[[7, 3]], atol=1e-3)
    mask = np.arange(120) % 2 == 0
    np.testing.assert_array_equal(model.get_latent_representation(None, mask), model.get_latent_representation()[mask])
    with pytest.raises(ValueError, match="batch_size"):
        model.get_latent_representation(batch_size=0)


def test_loading_takes_a_device(model, tmp_path, monkeypatch):
    model.save(tmp_path)
    assert type(model).load(tmp_path, device="cpu").device == torch.device("cpu")
    assert type(model).load(tmp_path, None, "cpu", 1).device == torch.device("cpu")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert {resolve_device("auto", device) for device in (1, "1", "cuda:1")} == {torch.device("cuda", 1)}
    with pytest.raises(ValueError, match="finds 2 GPUs"):
        resolve_device("gpu", 2)


def test_a_pickle_holds_no_counts(fit):
    studies = (mf.datasets.simulate(300, n_genes=100, n_peaks=0, depth=depth) for depth in (0.3, 5))
    assert all(b"csr_matrix" not in pickle.dumps(fit(study)) for study in studies)


def test_reading_properties_fits_nothing(mdata, fit, monkeypatch):
    model = fit(mdata)
    monkeypatch.setattr("mufacet._imputation.imputer.Imputer.fit", lambda *_: pytest.fail("a property did work"))
    for name in dir(type(model)):
        if isinstance(getattr(type(model), name), property) and name not in ("adata_manager", "registry"):
            getattr(model, name)
