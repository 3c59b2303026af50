"""The calls that the speed benchmark times: every public function, and the fastest peer that we know of for each."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import mudata as md
import numpy as np
import pandas as pd
import peers
import scanpy as sc
import wide
from scipy.sparse import hstack
from sklearn import metrics
from sklearn.cluster import KMeans
from sklearn.decomposition import NMF
from sklearn.neighbors import kneighbors_graph

import mufacet as mf

N_TYPES = 8
CELLS, QUERY = "(making the cells)", "(making the query)"
SHAPES = {"narrow": {"n_peaks": 0, "n_proteins": 30}, "wide": {"n_peaks": 100_000, "n_proteins": 0}}
REAL = "real"
N_DONORS = 8


@dataclass
class Bench:
    """One size and shape of data, and what the calls so far have returned."""

    n_cells: int
    shape: str
    accelerator: str
    folder: Path
    cache: Path
    results: dict[str, Any] = field(default_factory=dict)

    @property
    def data(self) -> Any:
        """The simulated cells."""
        return self.results[CELLS]

    def make_cells(self) -> md.MuData:
        """Simulate cells in memory, or open those of a real multiome's width; either way of donors in two states."""
        if self.shape == REAL:
            data = mf.read_backed(wide.cells(self.cache, self.n_cells))
            data.obs["state"] = pd.Categorical(np.arange(self.n_cells) // N_DONORS % 2)
        else:
            data = mf.datasets.simulate(self.n_cells, n_genes=2000, n_types=N_TYPES, **SHAPES[self.shape])
        data.obs["donor"] = pd.Categorical(np.arange(self.n_cells) % N_DONORS)
        return data

    @property
    def training(self) -> dict[str, Any]:
        """The options of every call that trains."""
        return {"accelerator": self.accelerator, "progress_bar": False}

    @cached_property
    def query(self) -> md.MuData:
        """Other cells, because a model knows those that it was trained on: the same counts, less ten genes."""
        obs = pd.DataFrame(index="new_" + self.data.obs_names)
        mods = {name: sc.AnnData(adata.X, obs, adata.var[[]]) for name, adata in self.data.mod.items()}
        return md.MuData(mods | {"rna": mods["rna"][:, 10:].copy()})

    @property
    def genes(self) -> pd.Index:
        """The names of the genes."""
        return self.data["rna"].var_names

    def labels(self, key: str = "cell_type") -> pd.Series:
        """Give planted labels."""
        return self.data.obs[key]

    def annotation(self) -> pd.DataFrame:
        """Place the genes evenly along the simulated chromosomes."""
        place, chromosome = np.divmod(np.arange(len(self.genes)), 22)
        start = (125_000 if self.shape == REAL else 400_000) * (place + 1)
        return pd.DataFrame({"chrom": chromosome + 1, "start": start, "end": start + 30_000, "gene": self.genes})

    def cohort(self) -> pd.DataFrame:
        """Make up 500 patients."""
        values = np.random.default_rng(0).exponential(size=(500, len(self.genes) + 1))
        return pd.DataFrame(values, columns=[*self.genes, "time"]).assign(event=1)

    def edges(self) -> pd.DataFrame:
        """Make up a network of 100,000 edges."""
        return pd.DataFrame(np.random.default_rng(0).choice(self.genes, (100_000, 2)), columns=["node1", "node2"])

    def normalized(self) -> Iterator[tuple[str, sc.AnnData]]:
        """Normalise each modality for scanpy, RNA first."""
        for name, adata in self.data.mod.items():
            yield name, peers.normalized(sc.AnnData(adata.X, self.data.obs[["cell_type"]], adata.var[[]]), name)

    def log_rna(self) -> sc.AnnData:
        """Normalise the RNA alone."""
        return next(self.normalized())[1]


@dataclass
class Case:
    """A call, the calls that must come before it, and its peer's name and call."""

    name: str
    run: Callable[[Bench], Any]
    needs: tuple[str, ...] = ()
    peer: tuple[str, Callable[[Bench], Any]] | None = None
    wide_only: bool = False


def _drawn(plot: Callable, *arguments: Any, **options: Any) -> None:
    plot(*arguments, show=False, **options)
    plt.savefig(io.BytesIO(), format="png")
    plt.close("all")


def _plot(name: str, needs: str, arguments: Callable[[Bench], tuple] = lambda b: (), **case: Any) -> Case:
    return Case(f"pl.{name}", lambda b: _drawn(getattr(mf.pl, name), b.data, *arguments(b)), (needs,), **case)


def _model_cases(name: str) -> list[Case]:
    """Time a model through its class, and on new cells."""
    key, train = name.lower(), f"{name}.train"

    def trained(b: Bench) -> Any:
        getattr(mf, name).setup_mudata(b.data)
        model = getattr(mf, name)(b.data, n_clusters=N_TYPES)
        model.train(**b.training)
        return model

    uses: dict[str, Callable[[Bench, Any], Any]] = {
        f"{name}.get_latent_representation": lambda b, model: model.get_latent_representation(b.query),
        f"{name}.predict": lambda b, model: model.predict(b.query),
        f"{name}.get_imputed": lambda b, model: model.get_imputed("rna", mdata=b.query, features=b.genes[:100]),
        f"{name}.save and load": lambda b, model: _save_and_load(model, b),
        f"tl.{key}(model=)": lambda b, model: getattr(mf.tl, key)(b.query, model=model),
    }
    return [
        Case(train, trained),
        *(
            Case(call, lambda b, use=use: use(b, b.results[f"tl.{key}"]), (f"tl.{key}", QUERY))
            for call, use in uses.items()
        ),
    ]


def _save_and_load(model: Any, b: Bench) -> None:
    model.save(b.folder / "model", overwrite=True)
    type(model).load(b.folder / "model", b.data, accelerator=b.accelerator)


def _label_score(name: str, peer: Callable | None = None) -> Case:
    def run(score: Callable, b: Bench) -> float:
        return score(b.labels().cat.codes, b.labels("state").cat.codes)

    return Case(
        f"metrics.{name}", lambda b: run(getattr(mf.metrics, name), b), (), peer and ("sklearn", partial(run, peer))
    )


def _embedding_score(name: str, **case: Any) -> Case:
    def run(b: Bench) -> float:
        return getattr(mf.metrics, name)(b.data.obsm["X_scmcs"], b.labels())

    return Case(f"metrics.{name}", run, ("tl.scmcs",), **case)


def _pca_and_kmeans(b: Bench) -> None:
    KMeans(N_TYPES, n_init=10, random_state=0).fit(peers.joined_pca(b.data, 0, b.accelerator))


def _nmf(b: Bench) -> None:
    parts = [adata.X.log1p() for adata in b.data.mod.values()]
    NMF(25, random_state=0).fit(hstack(parts, format="csr"))


def _nrkmeans(b: Bench) -> None:
    from clustpy.alternative import NrKmeans

    NrKmeans([N_TYPES, 2], n_init=10, random_state=0).fit(b.data.obsm["X_scmcs"].astype(float))


def _smoothing(b: Bench) -> None:
    graph = kneighbors_graph(b.data.obsm["X_scmcs"], 15, include_self=True)
    for adata in b.data.mod.values():
        graph @ adata.X


def _rank_features(b: Bench) -> None:
    for _, values in b.normalized():
        sc.tl.rank_genes_groups(values, "cell_type", method="t-test")


def _umap_plot(b: Bench) -> None:
    adata = sc.AnnData(b.data.obsm["X_scmcs"], obs=b.data.obs[["cell_type", "state"]])
    sc.pp.neighbors(adata, use_rep="X")
    sc.tl.umap(adata)
    _drawn(sc.pl.umap, adata, color=["cell_type", "state"])


def _dot_plot(b: Bench) -> None:
    for name, values in b.normalized():
        best = b.results["tl.markers"].query("rank <= 2")
        _drawn(sc.pl.dotplot, values, list(best["feature"][best["modality"] == name].unique()), "cell_type")


def _variable_features(b: Bench) -> None:
    for name, values in b.normalized():
        if name != "adt":
            sc.pp.highly_variable_genes(values, n_top_genes=values.n_vars // 2)


def _silhouette(b: Bench) -> float:
    return metrics.silhouette_score(b.data.obsm["X_scmcs"], b.labels(), sample_size=20_000, random_state=0)


def _across_donors(name: str, **options: Any) -> Case:
    def run(b: Bench) -> pd.DataFrame:
        return getattr(mf.tl, name)(b.data, "state", sample_key="donor", groupby="cell_type", **options)

    return Case(f"tl.{name}", run)


def _gene_sets(b: Bench) -> dict[str, np.ndarray]:
    return {f"set {i}": np.random.default_rng(i).choice(b.genes.to_numpy(), 50) for i in range(1000)}


CASES = [
    Case(CELLS, Bench.make_cells),
    Case(
        "tl.scmcs",
        lambda b: mf.tl.scmcs(b.data, n_clusters=N_TYPES, **b.training),
        peer=("PCA/LSI, k-means", _pca_and_kmeans),
    ),
    Case(
        "tl.scmnmf",
        lambda b: mf.tl.scmnmf(b.data, n_clusters=N_TYPES, **b.training),
        peer=("sklearn NMF(25)", _nmf),
    ),
    Case("tl.scmnmf(n_clusters=None)", lambda b: mf.tl.scmnmf(b.data, key_added="chosen", **b.training)),
    Case(QUERY, lambda b: b.query),
    *_model_cases("SCMCS"),
    *_model_cases("SCMNMF"),
    Case(
        "tl.alternative_clusterings(n_clusters=None)",
        lambda b: mf.tl.alternative_clusterings(b.data, accelerator=b.accelerator),
        ("tl.scmcs",),
    ),
    Case(
        "tl.alternative_clusterings",
        lambda b: mf.tl.alternative_clusterings(b.data, n_clusters=[N_TYPES, 2], accelerator=b.accelerator),
        ("tl.scmcs",),
        ("NrKmeans, 10 starts", _nrkmeans),
    ),
    Case("tl.explain_facets", lambda b: mf.tl.explain_facets(b.data), ("tl.alternative_clusterings",)),
    Case("tl.impute", lambda b: mf.tl.impute(b.data, b.results["tl.scmcs"]), ("tl.scmcs",), ("15-NN sums", _smoothing)),
    Case(
        "tl.transfer_labels",
        lambda b: mf.tl.transfer_labels(b.query, b.results["tl.scmcs"], "cell_type"),
        ("tl.scmcs", QUERY),
        ("sc.tl.ingest", lambda b: peers.ingest(b.log_rna(), b.log_rna(), 0)),
    ),
    Case("tl.select_rank(ranks=[5, 10])", lambda b: mf.tl.select_rank(b.data, ranks=[5, 10], **b.training)),
    Case("tl.informative_features", lambda b: mf.tl.informative_features(b.data), ("tl.scmnmf",)),
    Case("tl.markers", lambda b: mf.tl.markers(b.data, "cell_type"), peer=("rank_genes_groups", _rank_features)),
    _across_donors("differential_expression", modalities="rna"),
    _across_donors("differential_abundance"),
    Case("tl.recut", lambda b: mf.tl.recut(b.data, 2 * N_TYPES, key_added="finer"), ("tl.scmcs",)),
    Case("tl.evaluate", lambda b: mf.tl.evaluate(b.data, clusterings="scmcs", labels="cell_type"), ("tl.scmcs",)),
    Case("tl.gene_activity", lambda b: mf.tl.gene_activity(b.data, b.annotation()).shape, wide_only=True),
    Case("tl.link_peaks", lambda b: mf.tl.link_peaks(b.data, b.annotation()), wide_only=True),
    Case(
        "tl.enrichment",
        lambda b: mf.tl.enrichment(b.data, _gene_sets(b) | {"markers": b.results["tl.markers"]["feature"][:30]}),
        ("tl.markers",),
    ),
    Case("tl.interaction_modules", lambda b: mf.tl.interaction_modules(b.data, b.edges()), ("tl.markers",)),
    Case("tl.survival", lambda b: mf.tl.survival(b.data, b.cohort()), ("tl.markers",)),
    _label_score("ari", metrics.adjusted_rand_score),
    _label_score("nmi", metrics.normalized_mutual_info_score),
    _label_score("ami", metrics.adjusted_mutual_info_score),
    _label_score("accuracy"),
    _label_score("jaccard"),
    _embedding_score("silhouette", peer=("sklearn", _silhouette)),
    _embedding_score("dunn"),
    _embedding_score("batch_mixing"),
    _plot("clusterings", "tl.alternative_clusterings", peer=("scanpy's UMAP and plot", _umap_plot)),
    _plot("facets", "tl.explain_facets"),
    _plot("sankey", "tl.alternative_clusterings"),
    _plot("tree", "tl.scmcs"),
    Case("pl.mapping", lambda b: _drawn(mf.pl.mapping, b.query), ("tl.transfer_labels",)),
    _plot("differential_expression", "tl.differential_expression"),
    _plot("differential_abundance", "tl.differential_abundance"),
    _plot("history", "tl.scmcs"),
    _plot("modality_weights", "tl.scmcs"),
    _plot("imputation", "tl.impute", lambda b: (b.genes[:2],)),
    _plot("factors", "tl.scmnmf"),
    _plot("loadings", "tl.scmnmf"),
    _plot("rank_selection", "tl.select_rank(ranks=[5, 10])"),
    _plot("markers", "tl.markers", peer=("sc.pl.dotplot", _dot_plot)),
    _plot("enrichment", "tl.enrichment"),
    _plot("interaction_modules", "tl.interaction_modules"),
    _plot("survival", "tl.survival"),
    _plot("peak_links", "tl.link_peaks", lambda b: (b.results["tl.link_peaks"]["gene"].iloc[0],), wide_only=True),
    Case(
        "pl.cluster_stability",
        lambda b: _drawn(mf.pl.cluster_stability, b.data, key="chosen"),
        ("tl.scmnmf(n_clusters=None)",),
    ),
    Case("pl.metrics", lambda b: _drawn(mf.pl.metrics, b.results["tl.evaluate"]), ("tl.evaluate",)),
    # Last, because the models would take up its selection.
    Case(
        "pp.select_features",
        lambda b: mf.pp.select_features(b.data),
        peer=("highly_variable_genes", _variable_features),
    ),
]
