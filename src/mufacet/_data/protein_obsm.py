"""Antibody counts in ``obsm``, where totalVI keeps them, with their results beside them."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.sparse import issparse

from mufacet._runtime.log import logger

_KEYS = ("protein_expression", "protein_counts", "protein", "proteins", "adt", "ADT")


def result_name(obsm_key: str, key: str) -> str:
    """Name the entry that stands in for a layer (in ``obsm``), or for ``varm`` or ``var`` (in ``uns``)."""
    return f"{obsm_key}_{key}"


def protein_key(adata: AnnData) -> str | None:
    """Find the entry of ``obsm`` that holds antibody counts."""
    for key in (key for key in _KEYS if key in adata.obsm):
        stored = adata.obsm[key]
        values = np.nan_to_num(np.asarray(stored.data if issparse(stored) else stored[:1000], dtype=np.float32))
        if values.any() and (values >= 0).all() and (values % 1 == 0).all():
            return key
        logger.warning("Leaving obsm[%r] alone, because it holds no raw counts.", key)
    return None


def protein_adata(adata: AnnData, obsm_key: str) -> AnnData:
    """Wrap the antibodies and their stored results as an AnnData of their own."""
    stored = adata.obsm[obsm_key]
    names = stored.columns if isinstance(stored, pd.DataFrame) else adata.uns.get("protein_names", [])
    names = names if len(names) == stored.shape[1] else range(stored.shape[1])
    var = pd.DataFrame(index=[str(name) for name in names])
    proteins = AnnData(stored if issparse(stored) else np.asarray(stored, dtype=np.float32), var=var)
    proteins.obs.index = adata.obs_names
    prefix = result_name(obsm_key, "")
    for name, values in [*adata.obsm.items(), *adata.uns.items()]:
        if str(name).startswith(prefix) and isinstance(values, np.ndarray | pd.DataFrame):
            key, values = name.removeprefix(prefix), np.asarray(values)
            if name in adata.obsm and values.shape == proteins.shape:
                proteins.layers[key] = values
            elif name in adata.uns and values.shape[:1] == (proteins.n_vars,):
                (proteins.var if values.ndim == 1 else proteins.varm)[key] = values
    return proteins
