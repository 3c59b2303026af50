"""Switch off each part of scMCs, and score the clusters, the neighbours, and cells as another study might see them."""

import logging
import warnings

import anndata as ad
import numpy as np
import pandas as pd
from common import SIX_SETS, options, read_set, report
from scipy.sparse import csr_matrix
from sklearn.metrics import f1_score
from sklearn.neighbors import KNeighborsClassifier

import mufacet as mf

ABLATIONS = {
    "defaults": {},
    "no count encoders": {"count_encoders": False},
    "no attention": {"attention": False},
    "no discriminator": {"discriminator_weight": 0},
    "no contrastive loss": {"contrastive_weight": 0},
    "no count likelihoods": {"count_likelihoods": False},
    "no training (`lr=0`)": {"lr": 0, "max_epochs": 1},
}
MAX_CELLS, MIN_CELLS, N_NEIGHBORS = 5_000, 10, 10


def disturbed(rna: ad.AnnData, rng: np.random.Generator) -> ad.AnnData:
    """Keep 35% of the genes, and give each a log-normal gain."""
    other = rna[:, np.sort(rng.permutation(rna.n_vars)[: rna.n_vars * 35 // 100])].copy()
    other.X = csr_matrix(rng.poisson(other.X.toarray() * rng.lognormal(-0.3, 0.8, other.n_vars)), dtype="f4")
    return other


def main() -> None:
    """Train on three quarters of each set's cells, and print each variant's mean scores over the sets."""
    parser = options(__doc__)
    parser.add_argument("--sets", nargs="+", default=SIX_SETS)
    args, rows = parser.parse_args(), []
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for data in args.sets:
        whole, rng = read_set(args.folder, data), np.random.default_rng(0)
        cells = rng.permutation(whole.n_obs)[:MAX_CELLS]
        mdata, held_out = whole[cells[len(cells) // 4 :]].copy(), whole[cells[: len(cells) // 4]]
        other, truth = disturbed(held_out["rna"], rng), mdata.obs["cell_type"].astype(str)
        types = truth.value_counts().loc[lambda sizes: sizes >= MIN_CELLS].index
        for variant, settings in ABLATIONS.items():
            for seed in range(args.seeds):
                fixed = {"n_clusters": truth.nunique(), "accelerator": args.accelerator, "progress_bar": False}
                model = mf.tl.scmcs(mdata, random_state=seed, **fixed, **settings)
                vote = KNeighborsClassifier(N_NEIGHBORS).fit(mdata.obsm["X_scmcs"], truth)
                moved = vote.predict(model.get_latent_representation(other))
                scores = {
                    "ARI": mf.metrics.ari(truth, mdata.obs["scmcs"].astype(str)),
                    "neighbours": f1_score(truth, vote.predict(None), average="macro", labels=types),
                    "disturbed": f1_score(held_out.obs["cell_type"].astype(str), moved, average="macro", labels=types),
                }
                rows.append({"variant": variant, **scores})
    table = pd.DataFrame(rows).groupby("variant", sort=False).mean()
    report(table, args.output, "ablation", title=f"Mean of {len(args.sets)} sets and {args.seeds} seeds")


if __name__ == "__main__":
    main()
