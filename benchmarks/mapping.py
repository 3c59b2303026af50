"""Mapping between studies, new types and speed, beside Symphony and CellTypist."""

import logging
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

import anndata as ad
import mudata as md
import numpy as np
import pandas as pd
import scanpy as sc
from common import options, read_set, report
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, roc_auc_score

import mufacet as mf
from mufacet._mapping.survey import Survey

STUDIES = ("pbmc_10x10k_4000g", "pbmc_facs_zheng", "pbmc_teaseq_rna_adt", "kang_8donors", "covid_cite_liu")
NOVELTY_SETS = ("pbmc_10x10k_4000g", "cellmix_snare", "covid_cite_liu", "pbmc_specter")
# The studies' labels under one set of names, by their start. The rules are model-labelled; other cells are left out.
TYPES = {
    "B": r"B$|B[ ._](cells|Activated|Naive|Mem)|CD19",
    "CD4 T": r"(T[._])?CD4",
    "CD8 T": r"(T[._])?CD8",
    "NK": r"NK$|NK cells|CD56\+ NK",
    "CD14 monocyte": r"(Mono[._])?CD14|Mono_Classical",
    "CD16 monocyte": r"(Mono[._])?CD16|Mono_Nonclassical",
    "DC": r"Dendritic|DC$|DC\.Myeloid",
}
SURE, MIN_CELLS = 0.9, 10

# Takes a query, and gives each cell's label and the confidence in it.
Labeler = Callable[[ad.AnnData], tuple[np.ndarray, np.ndarray]]


def blood(folder: Path, name: str, n_cells: int, seed: int = 0) -> ad.AnnData:
    """Give a sample of a study's RNA, with its types under the common names."""
    whole = read_set(folder, name)
    own, types = whole.obs["cell_type"].astype(str), pd.Series(None, whole.obs_names, object)
    for common, pattern in TYPES.items():
        types[own.str.match(pattern)] = common
    rna = whole["rna"][types.dropna().index, ~whole["rna"].var_names.duplicated()]
    rna = rna[np.sort(np.random.default_rng(seed).permutation(rna.n_obs)[:n_cells])]
    return ad.AnnData(rna.X.copy(), types[rna.obs_names].to_frame("cell_type"), rna.var[[]])


def ours(model: mf.SCMCS | mf.SCMNMF) -> Labeler:
    """Label as a user does."""

    def label(query: ad.AnnData) -> tuple[np.ndarray, np.ndarray]:
        mf.tl.transfer_labels(query, model, "cell_type")
        return query.obs["predicted_cell_type"].to_numpy(), query.obs["predicted_cell_type_confidence"].to_numpy()

    return label


def cell_by_cell(model: mf.SCMCS) -> Labeler:
    """Label with no look at the query as a whole, as for a query of a few cells."""

    def label(query: ad.AnnData) -> tuple[np.ndarray, np.ndarray]:
        cells = model.query(model.read(query))
        cells.survey = Survey.plain(cells.dataset)
        return cells.label(model.reference("cell_type").voters["cell_type"])[:2]

    return label


def logged(counts: ad.AnnData) -> ad.AnnData:
    """Normalise as both peers ask."""
    values = counts.copy()
    sc.pp.normalize_total(values, target_sum=1e4)
    sc.pp.log1p(values)
    return values


def celltypist(reference: ad.AnnData) -> Labeler:
    """Train CellTypist at its defaults."""
    import celltypist as peer

    # It passes arguments that scikit-learn has since removed.
    def regression(multi_class: str, n_jobs: int, **settings: object) -> OneAgainstRest:
        return OneAgainstRest(**settings)

    with patch.object(sys.modules["celltypist.train"], "LogisticRegression", regression):
        model = peer.train(logged(reference), "cell_type", check_expression=False)

    def label(query: ad.AnnData) -> tuple[np.ndarray, np.ndarray]:
        found = peer.annotate(logged(query), model)
        return found.predicted_labels["predicted_labels"].to_numpy(), found.probability_matrix.max(axis=1).to_numpy()

    return label


class OneAgainstRest(LogisticRegression):
    """What ``multi_class="ovr"`` did."""

    def fit(self, values: np.ndarray, labels: np.ndarray) -> "OneAgainstRest":
        """Fit one regression for each label."""
        self.classes_, self.n_features_in_ = np.unique(labels), values.shape[1]
        fits = [LogisticRegression(**self.get_params()).fit(values, labels == own) for own in self.classes_]
        self.coef_, self.intercept_ = (
            np.vstack([fit.coef_ for fit in fits]),
            np.hstack([fit.intercept_ for fit in fits]),
        )
        return self


def symphony(reference: ad.AnnData) -> Labeler:
    """Build a reference as symphonypy's tutorial does. Its vote gives no confidence."""
    import symphonypy as peer

    reference = logged(reference)
    sc.pp.highly_variable_genes(reference, n_top_genes=3000, subset=True)
    sc.pp.scale(reference, max_value=10)
    sc.pp.pca(reference, 30, zero_center=False)
    # For a reference with no batches it stores centroids where Symphony needs weighted sums, and its F1 falls to 0.23.
    peer.tl.map_embedding(reference[:50].copy(), reference)
    reference.uns["harmony"]["C"] = reference.uns["harmony"]["R"] @ reference.obsm["X_pca"]

    def label(query: ad.AnnData) -> tuple[np.ndarray, np.ndarray]:
        query = logged(query)
        peer.tl.map_embedding(query, reference)
        peer.tl.transfer_labels_kNN(query, reference, "cell_type", ref_basis="X_pca")
        return query.obs["cell_type"].to_numpy(), np.full(query.n_obs, np.nan)

    return label


def labelers(reference: ad.AnnData, fit: Callable, *, variants: bool) -> Iterator[tuple[str, Labeler]]:
    """Train each method on a reference."""
    trained = fit("scmcs", reference)
    yield "scMCs", ours(trained)
    yield "scMNMF", ours(fit("scmnmf", reference))
    if variants:
        untrained = fit("scmcs", reference, lr=0, max_epochs=1)
        yield "scMCs, `lr=0`", ours(untrained)
        yield "scMCs, cell by cell", cell_by_cell(trained)
        yield "scMCs, cell by cell, `lr=0`", cell_by_cell(untrained)
    yield "CellTypist", celltypist(reference)
    yield "Symphony", symphony(reference)


def unlabeled(query: ad.AnnData) -> ad.AnnData:
    """Hide the truth."""
    return ad.AnnData(query.X, query.obs[[]], query.var)


def studies(folder: Path, fit: Callable) -> Iterator[dict]:
    """Map each blood study onto each other one, by RNA."""
    sets = {name: blood(folder, name, 2_500) for name in STUDIES}
    for source, reference in sets.items():
        for method, label in labelers(reference.copy(), fit, variants=True):
            for query in (query for name, query in sets.items() if name != source):
                truth = query.obs["cell_type"].astype(str).to_numpy()
                found, confidence = label(unlabeled(query))
                found, known = np.asarray(found).astype(str), np.isin(truth, reference.obs["cell_type"])
                sure = pd.Series(confidence >= SURE).where(~np.isnan(confidence)).astype(float)
                types = [own for own in set(truth[known]) if (truth == own).sum() >= MIN_CELLS]
                yield {
                    "row": method,
                    "F1": f1_score(truth[known], found[known], average="macro", labels=types),
                    "sure": sure[known].mean(),
                    "sure and wrong": pd.Series(found != truth)[known & (sure == 1)].mean(),
                    "unknown but sure": sure[~known].mean() if (~known).sum() >= MIN_CELLS else np.nan,
                }


def novelty(folder: Path, fit: Callable) -> Iterator[dict]:
    """Train on half of 5,000 cells, whole and then less each type in turn, and map the other half."""
    for name in NOVELTY_SETS:
        whole = read_set(folder, name)
        cells = whole.obs_names[np.random.default_rng(0).permutation(whole.n_obs)[:5_000]]
        types = whole.obs["cell_type"].astype(str)
        truth, sizes = types[cells[1::2]].to_numpy(), types[cells[1::2]].value_counts()
        for left_out in (None, *sizes.index[sizes >= MIN_CELLS]):
            kept = cells[::2][types[cells[::2]] != left_out]
            reference, query = (
                md.MuData({k: a[own].copy() for k, a in whole.mod.items()}) for own in (kept, cells[1::2])
            )
            reference.obs["kind"] = types[kept]
            # Novelty reads little of the network, so a short training keeps the many fits quick.
            model, row = fit("scmcs", reference, max_epochs=None if left_out is None else 3), {"row": name}
            for seen, own in {"all modalities": query, "RNA": query["rna"].copy()}.items():
                mf.tl.transfer_labels(own, model, "kind")
                if left_out is None:
                    row[f"accuracy, {seen}"] = np.mean(own.obs["predicted_kind"].astype(str) == truth)
                else:
                    row[f"AUROC, {seen}"] = roc_auc_score(
                        truth == left_out, own.obs["predicted_kind_novelty"].fillna(1)
                    )
            yield row


def speed(folder: Path, fit: Callable) -> Iterator[dict]:
    """Label 10,000 cells from their raw counts, with the reference ready; the best of three, in CPU seconds."""
    query = blood(folder, "kang_8donors", 10_000)
    for method, label in labelers(blood(folder, "pbmc_10x10k_4000g", 10_000), fit, variants=False):
        seconds = []
        for _ in range(3):
            start = time.process_time()
            label(unlabeled(query))
            seconds.append(time.process_time() - start)
        yield {"row": method, "seconds": min(seconds)}


TASKS = {task.__name__: task for task in (studies, novelty, speed)}


def fitted(key: str, data: ad.AnnData | md.MuData, **settings: object) -> mf.SCMCS | mf.SCMNMF:
    """Fit a model to a copy."""
    return getattr(mf.tl, key)(data.copy(), progress_bar=False, **settings)


def main() -> None:
    """Run the benchmark."""
    parser = options(__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for task in args.tasks:
        fits = [partial(fitted, accelerator=args.accelerator, random_state=seed) for seed in range(args.seeds)]
        table = pd.DataFrame([row for fit in fits for row in TASKS[task](args.folder, fit)])
        title = f"Mapping: {task}, mean of {args.seeds} seeds"
        report(table.groupby("row", sort=False).mean().rename_axis(""), args.output, f"mapping_{task}", title=title)


if __name__ == "__main__":
    main()
