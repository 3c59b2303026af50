"""The tools that mufacet is compared with, each at its defaults on at most 2,000 variable genes.

Each takes raw counts and gives an embedding or, for WNN, a sparse neighbour graph.
"""

import tempfile

import anndata as ad
import mudata as md
import numpy as np
import pandas as pd
import scanpy as sc
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.decomposition import TruncatedSVD

N_GENES = 2_000
N_COMPONENTS = 30
Representation = np.ndarray | sparse.csr_matrix


def counts(mdata: md.MuData) -> dict[str, ad.AnnData]:
    """Copy each modality, without its empty features and with only the variable genes."""
    copies = {}
    for name, adata in mdata.mod.items():
        copy = ad.AnnData(sparse.csr_matrix(adata.X, dtype=np.float32), obs=adata.obs[[]], var=adata.var[[]])
        keep = copy.X.getnnz(axis=0) > 0
        if name == "rna" and keep.sum() > N_GENES:
            variable = sc.pp.highly_variable_genes(normalized(copy, name), n_top_genes=N_GENES, inplace=False)
            keep &= variable["highly_variable"].to_numpy()
        copies[name] = copy[:, keep].copy()
    return copies


def normalized(adata: ad.AnnData, modality: str) -> ad.AnnData:
    """Give log-normalised RNA, log TF-IDF of ATAC, or centred log ratios of proteins."""
    adata = adata.copy()
    if modality == "adt":
        logs = np.log1p(adata.X.toarray())
        adata.X = logs - logs.mean(axis=1, keepdims=True)
        return adata
    sc.pp.normalize_total(adata, target_sum=1e4)
    if modality == "atac":
        adata.X.data *= (adata.n_obs / adata.X.getnnz(axis=0).clip(1))[adata.X.indices]
    sc.pp.log1p(adata)
    return adata


def components(adata: ad.AnnData, modality: str, seed: int) -> np.ndarray:
    """Give a modality's principal components or, for ATAC, its LSI components without the first."""
    values = normalized(adata, modality)
    n_components = min(N_COMPONENTS, min(values.shape) - 2)
    if modality == "atac":
        return TruncatedSVD(n_components + 1, random_state=seed).fit_transform(values.X)[:, 1:]
    return sc.pp.pca(values.X, n_components, random_state=seed)


def joined_pca(mdata: md.MuData, seed: int, accelerator: str) -> Representation:
    """Join the modalities' components, with equal variance for each modality."""
    parts = [components(adata, name, seed) for name, adata in counts(mdata).items()]
    return np.hstack([(part - part.mean(0)) / np.sqrt(part.var(0).sum()) for part in parts])


def wnn(mdata: md.MuData, seed: int, accelerator: str) -> Representation:
    """Build muon's weighted nearest-neighbour graph."""
    import muon

    modalities = counts(mdata)
    for name, adata in modalities.items():
        adata.obsm["X_pca"] = components(adata, name, seed)
        sc.pp.neighbors(adata, use_rep="X_pca", random_state=seed)
    joined = md.MuData(modalities)
    muon.pp.neighbors(joined, random_state=seed)
    return sparse.csr_matrix(joined.obsp["connectivities"])


def snapatac2(mdata: md.MuData, seed: int, accelerator: str) -> Representation:
    """Run SnapATAC2's ``multi_spectral``."""
    import snapatac2 as snap

    inputs = [normalized(adata, name) if name == "rna" else adata for name, adata in counts(mdata).items()]
    return snap.tl.multi_spectral(inputs, features=None, random_state=seed)[1]


def mofa(mdata: md.MuData, seed: int, accelerator: str, n_factors: int = 15) -> Representation:
    """Fit Gaussian MOFA+ factors."""
    import mofapy2  # noqa: F401  (muon would turn its absence into another error)
    import muon

    joined = md.MuData({name: normalized(adata, name) for name, adata in counts(mdata).items()})
    with tempfile.TemporaryDirectory() as folder:
        muon.tl.mofa(
            joined, n_factors=n_factors, likelihoods="gaussian", use_var=None, seed=seed, outfile=f"{folder}/m.hdf5"
        )
    return joined.obsm["X_mofa"]


def fit_scvi(mdata: md.MuData, seed: int, accelerator: str, **training: object):
    """Train MultiVI on RNA and ATAC, or totalVI on RNA and proteins."""
    import scvi

    scvi.settings.seed = seed
    joined = md.MuData(counts(mdata))
    if "atac" in joined.mod:
        scvi.model.MULTIVI.setup_mudata(joined, modalities={"rna_layer": "rna", "atac_layer": "atac"})
        model = scvi.model.MULTIVI(joined, n_genes=joined["rna"].n_vars, n_regions=joined["atac"].n_vars)
    else:
        joined["adt"].X = joined["adt"].X.toarray()
        scvi.model.TOTALVI.setup_mudata(joined, modalities={"rna_layer": "rna", "protein_layer": "adt"})
        model = scvi.model.TOTALVI(joined)
    model.train(accelerator=accelerator, enable_progress_bar=False, **training)
    return model


def scvi_model(mdata: md.MuData, seed: int, accelerator: str, **training: object) -> Representation:
    """Give the embedding of MultiVI or totalVI."""
    return fit_scvi(mdata, seed, accelerator, **training).get_latent_representation()


PEERS = {
    "pca": ("Joined PCA/LSI", joined_pca),
    "wnn": ("WNN", wnn),
    "snapatac2": ("SnapATAC2", snapatac2),
    "mofa": ("MOFA+", mofa),
    "scvi": ("MultiVI or totalVI", scvi_model),
}


def ingest(reference: ad.AnnData, query: ad.AnnData, seed: int) -> pd.Series:
    """Transfer ``obs["cell_type"]`` between normalised data with scanpy's ``ingest``."""
    sc.pp.pca(reference, random_state=seed)
    sc.pp.neighbors(reference, random_state=seed)
    sc.tl.ingest(query, reference, obs="cell_type", embedding_method="pca")
    return query.obs["cell_type"]


def neighbor_graph(embedding: np.ndarray) -> sparse.csr_matrix:
    """Build scanpy's neighbour graph."""
    adata = ad.AnnData(np.asarray(embedding, dtype=np.float32))
    sc.pp.neighbors(adata, use_rep="X", transformer="sklearn" if len(embedding) < 50_000 else None)
    return adata.obsp["connectivities"]


def leiden(graph: sparse.csr_matrix, n_clusters: int, seed: int) -> np.ndarray:
    """Bisect Leiden's resolution for ``n_clusters``, and give the nearest that was found."""
    adata, low, high, tried = ad.AnnData(shape=(graph.shape[0], 0)), 1e-3, 30.0, []
    for _ in range(12):
        resolution = (low * high) ** 0.5
        sc.tl.leiden(adata, resolution=resolution, adjacency=graph, flavor="igraph", n_iterations=2, random_state=seed)
        tried.append(adata.obs["leiden"].cat.codes.to_numpy())
        if (found := tried[-1].max() + 1) == n_clusters:
            break
        low, high = (resolution, high) if found < n_clusters else (low, resolution)
    return min(tried, key=lambda codes: abs(codes.max() + 1 - n_clusters))


def clusterings(representation: Representation, n_clusters: int, seeds: range) -> dict[str, list[np.ndarray]]:
    """Cut a peer's result by Leiden and, if it is an embedding, by k-means, once for each seed."""
    if sparse.issparse(representation):
        return {"leiden": [leiden(representation, n_clusters, seed) for seed in seeds]}
    by_kmeans = [KMeans(n_clusters, n_init=10, random_state=seed).fit_predict(representation) for seed in seeds]
    return {"k-means": by_kmeans, **clusterings(neighbor_graph(representation), n_clusters, seeds)}
