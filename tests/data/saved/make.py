"""Write the tiny models of the present format that later versions must still load."""

from pathlib import Path

import mufacet as mf
from mufacet._io.model_folder import FORMAT_VERSION


def main():
    folder = Path(__file__).parent / f"format_{FORMAT_VERSION}"
    cells = mf.datasets.simulate(120, n_genes=30, n_peaks=30, n_proteins=5, n_types=3, n_batches=2, type_effect=2.0)
    reference, query = cells[:90].copy(), cells[90:].copy()
    options = {"n_clusters": 3, "batch_key": "batch", "accelerator": "cpu", "progress_bar": False}
    models = {
        "scmcs": mf.tl.scmcs(reference, max_epochs=20, n_latent=4, n_hidden=8, **options),
        "scmnmf": mf.tl.scmnmf(reference, n_factors=4, **options),
    }
    for key, model in models.items():
        model.save(folder / key, overwrite=True, labels="cell_type")
        table = model.predict(query, labels="cell_type")
        query.obsm[f"X_{key}"] = model.get_latent_representation(query)
        for column in (key, "cell_type"):
            query.obs[f"{key}_{column}"] = table[column]
        mf.tl.impute(
            query, model, transform_batch=reference.obs["batch"].iloc[0], remove_background=True, key_added=key
        )
    for adata in query.mod.values():
        adata.varm.clear()
    query.write(folder / "cells.h5mu")


if __name__ == "__main__":
    main()
