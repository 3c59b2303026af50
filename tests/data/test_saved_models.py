"""Saving, loading, and the interface inherited from scvi-tools."""

import gc
import json
import os
import weakref
from pathlib import Path

import mudata as md
import numpy as np
import pandas as pd
import pytest
import torch
from scvi.model.base import BaseModelClass

import mufacet as mf

FIXTURES = Path(__file__).parent / "saved"
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def model(_simulated, fit, method):
    mdata = _simulated.copy()
    model = fit(mdata, batch_key="batch")
    mf.tl.alternative_clusterings(mdata, n_clusters=[3, 2], use_rep=f"X_{method}")
    return model


@pytest.fixture
def folder(model, tmp_path):
    model.save(tmp_path / "model", labels="cell_type")
    return tmp_path / "model"


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def edit_manifest(folder, **changes):
    (folder / "model.json").write_text(json.dumps(json.loads((folder / "model.json").read_text()) | changes))


def test_a_loaded_model_predicts_the_same_without_its_data(model, folder, mdata):
    assert sorted(file.suffix for file in folder.iterdir()) == [".json", ".safetensors"]
    generator = torch.get_rng_state()
    loaded = type(model).load(folder)
    assert torch.equal(torch.get_rng_state(), generator)
    np.testing.assert_allclose(
        loaded.get_latent_representation(mdata), model.get_latent_representation(mdata), atol=1e-5
    )
    pd.testing.assert_frame_equal(loaded.predict(mdata), model.predict(mdata, labels="cell_type"), atol=1e-3)
    assert list(loaded.history) == list(model.history)
    for term in model.history:
        np.testing.assert_array_equal(loaded.history[term], model.history[term])
    with pytest.raises(ValueError, match="loaded without data"):
        loaded.predict()
    with pytest.raises(KeyError, match=r"Save it with labels=\['state'\]"):
        loaded.predict(mdata, labels="state")
    loaded.save(folder.parent / "again")
    assert contents(folder.parent / "again") == contents(folder)


def test_only_the_training_data_serves_as_the_reference(model, folder, mdata):
    loaded = type(model).load(folder, mdata)
    np.testing.assert_allclose(loaded.get_latent_representation(), model.get_latent_representation(), atol=1e-4)
    assert "state" in loaded.predict(labels="state")
    loaded = type(model).load(folder, mdata=mdata[:50].copy())
    assert len(loaded.predict()) == 50
    with pytest.raises(KeyError, match="without its training data"):
        loaded.predict(labels="state")
    with pytest.raises(ValueError, match="can map cells but not train"):
        loaded.train()


def test_a_loaded_model_restores_the_facets_of_its_training_data(model, folder, mdata, fit):
    fit(mdata, model=type(model).load(folder, mdata))
    # The labels come from a vote, which may differ at a border.
    is_same, is_sure = mdata.obs["facet_1"] == model.adata.obs["facet_1"], mdata.obs["facet_1_confidence"] > 0.7
    assert is_sure.mean() > 0.5
    assert is_same[is_sure].mean() > 0.95


def test_data_and_several_models_can_share_a_folder(model, folder):
    before = contents(folder)
    model.save(folder, prefix="second_", save_anndata=True)
    assert before.items() < contents(folder).items()
    assert type(model).load(folder, prefix="second_").adata.obs_names.equals(model.adata.obs_names)


def test_data_is_saved_only_where_it_harms_nothing_and_can_be_read_back(model, folder, mdata, tmp_path):
    (tmp_path / "mdata.h5mu").write_text("mine")
    with pytest.raises(FileExistsError, match="not part of a model"):
        model.save(tmp_path, save_anndata=True)
    loaded = type(model).load(folder, mdata)
    mdata["rna"].X = -mdata["rna"].X
    with pytest.raises(ValueError, match="could not read this data back"):
        loaded.save(tmp_path / "new", save_anndata=True)
    assert not (tmp_path / "new").exists()


def test_a_model_is_replaced_only_on_request_and_whole(model, folder):
    before = contents(folder)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        model.save(folder)
    assert contents(folder) == before
    (folder / "notes.txt").write_text("mine")
    model.save(folder, overwrite=True)
    assert sorted(file.suffix for file in folder.iterdir()) == [".json", ".safetensors", ".txt"]
    assert "cell_type" not in type(model).load(folder).predict(model.adata)


@pytest.mark.parametrize("failing_file", [".safetensors", ".json"])
def test_a_failed_save_harms_nothing(model, folder, monkeypatch, failing_file):
    before, replace = contents(folder), os.replace

    def failing_replace(source, target):
        if Path(target).suffix == failing_file:
            raise OSError("No space left on device")
        replace(source, target)

    monkeypatch.setattr(os, "replace", failing_replace)
    with pytest.raises(OSError, match="No space"):
        model.save(folder, overwrite=True)
    assert contents(folder) == before


def test_saving_replaces_only_the_files_of_the_earlier_model(model, folder, tmp_path):
    (folder / "mdata.h5mu").write_text("mine")
    (folder / "weights-0123456789abcdef.safetensors").write_text("mine")
    with pytest.raises(FileExistsError, match="not part of a model"):
        model.save(folder, overwrite=True, save_anndata=True)
    model.save(folder, overwrite=True)
    assert list(contents(folder).values()).count(b"mine") == 2
    (tmp_path / "model.json").write_text('{"format": "mine"}')
    with pytest.raises(FileExistsError, match="not part of a model"):
        model.save(tmp_path, overwrite=True)
    for _ in range(2):
        model.save(tmp_path / "whole", overwrite=True, save_anndata=True)
    model.adata[:10].copy().write(tmp_path / "whole" / "mdata.h5mu")
    with pytest.raises(FileExistsError, match="has changed since"):
        model.save(tmp_path / "whole", overwrite=True, save_anndata=True)


@pytest.mark.parametrize("failing_step", range(4))
def test_an_interrupted_save_never_pairs_a_model_with_anothers_data(model, folder, monkeypatch, failing_step):
    other = type(model).load(folder, model.adata[:40].copy())
    other.key_ = "other"
    model.save(folder, overwrite=True, save_anndata=True)
    steps, replace = iter(range(10)), os.replace

    def interrupted_replace(source, target):
        if next(steps) == failing_step:
            raise KeyboardInterrupt
        replace(source, target)

    monkeypatch.setattr(os, "replace", interrupted_replace)
    with pytest.raises(KeyboardInterrupt):
        other.save(folder, overwrite=True, save_anndata=True)
    loaded = type(model).load(folder)
    assert (loaded.key_, loaded.adata.n_obs) == (("other", 40) if failing_step == 3 else (model.key_, 120))
    model.save(folder, overwrite=True, save_anndata=True)
    assert sorted(file.suffix for file in folder.iterdir()) == [".h5mu", ".json", ".safetensors"]


def flip_a_bit(folder):
    weights = next(folder.glob("*.safetensors"))
    content = bytearray(weights.read_bytes())
    content[-1] ^= 1
    weights.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_a_bit, "damaged.*checksum"),
        (lambda folder: next(folder.glob("*.safetensors")).unlink(), "damaged or incomplete"),
        (lambda folder: os.truncate(folder / "model.json", 100), "damaged"),
        (lambda folder: (folder / "model.json").write_text("[]"), "damaged"),
        (lambda folder: edit_manifest(folder, module={"unknown": 1}), "damaged"),
        (lambda folder: edit_manifest(folder, sha256="../elsewhere"), "damaged"),
        (lambda folder: edit_manifest(folder, format_version=99), "version 99, newer.*Upgrade mufacet"),
        (lambda folder: edit_manifest(folder, **{"class": "Other"}), "Load it with Other.load"),
        (lambda folder: (folder / "model.json").rename(folder / "model.pt"), "no saved model.*pickle"),
    ],
)
def test_a_damaged_or_foreign_model_gets_a_clear_error(model, folder, damage, message):
    damage(folder)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        type(model).load(folder)


@pytest.mark.parametrize("folder", [FIXTURES, FIXTURES / "format_2"], ids=["format 1", "format 2"])
def test_a_model_saved_by_an_earlier_build_gives_its_results(method, folder):
    """When this fails, saved models have changed meaning: see docs/saved-format.md."""
    stored = md.read_h5mu(folder / "cells.h5mu")
    loaded = getattr(mf, method.upper()).load(folder / method, accelerator="cpu")
    embedding = stored.obsm[f"X_{method}"]
    np.testing.assert_allclose(loaded.get_latent_representation(stored), embedding, atol=0.01 * embedding.std())
    table = loaded.predict(stored)
    for column in (method, "cell_type"):
        assert np.mean(table[column].astype(str) == stored.obs[f"{method}_{column}"].astype(str)) > 0.95
    if method in stored["adt"].layers:
        batch = stored.uns[method]["params"]["transform_batch"]
        clean = loaded.get_imputed("adt", mdata=stored, transform_batch=batch, remove_background=True)
        np.testing.assert_allclose(clean, stored["adt"].layers[method], rtol=0.05, atol=0.5)


def test_a_model_of_format_1_gives_its_estimates_also_once_saved_again(method, tmp_path):
    stored, cls = md.read_h5mu(FIXTURES / "results.h5mu"), getattr(mf, method.upper())
    loaded = cls.load(FIXTURES / method, accelerator="cpu")
    loaded.save(tmp_path)
    for model in (loaded, cls.load(tmp_path, accelerator="cpu")):
        np.testing.assert_allclose(model.get_latent_representation(stored), stored.obsm[f"X_{method}"], atol=1e-3)
        assert model.predict(stored)[method].tolist() == stored.obs[method].tolist()
        for name, adata in stored.mod.items():
            expected = adata.layers[f"{method}_imputed"]
            np.testing.assert_allclose(model.get_imputed(name, mdata=stored), expected, rtol=1e-2, atol=1e-4)


def test_inherited_methods_work_or_say_why_not(model, folder, capsys):
    assert isinstance(model, BaseModelClass)
    assert model.is_trained
    assert model.device == torch.device("cpu")
    assert "Trained" in repr(model)
    assert (model.summary_stats.n_cells, model.summary_stats.n_batch, model.summary_stats.n_rna) == (120, 2, 60)
    assert model.get_var_names()["adt"].equals(model.adata["adt"].var_names)
    assert len(model.get_state_registry("batch").categorical_mapping) == 2
    assert model.get_setup_arg("batch_key") == model.load_registry(folder)["setup_args"]["batch_key"] == "batch"
    for view in (model.view_anndata_setup, model.view_setup_method_args, lambda: model.view_setup_args(folder)):
        view()
        assert "batch_key='batch'" in capsys.readouterr().out
    for name in ("get_anndata_manager", "transfer_fields", "data_registry", "convert_legacy_save"):
        with pytest.raises(NotImplementedError):
            getattr(model, name)(model.adata)


def test_a_model_needs_setting_up_and_training(model, mdata, tmp_path):
    cls, before = type(model), repr(mdata)
    cls.setup_mudata(mdata)
    assert repr(mdata) == before
    with pytest.raises(ValueError, match="setup_mudata on it first"):
        cls(mdata.copy())
    untrained = cls(mdata)
    for call in (untrained.predict, untrained.get_latent_representation, lambda: untrained.save(tmp_path)):
        with pytest.raises(RuntimeError, match=r"model.train\(\)"):
            call()


def test_setting_up_keeps_no_object_alive(model, _simulated):
    mdata = _simulated.copy()
    type(model).setup_mudata(mdata)
    alive = weakref.ref(mdata)
    del mdata
    gc.collect()
    assert alive() is None
