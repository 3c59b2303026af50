"""Switch off each part of scMCs, or change one setting, and score the clusters at the true number."""

import pandas as pd
from common import SIX_SETS, options, read_set, report

import mufacet as mf

ABLATIONS = {
    "defaults": {},
    "no attention": {"attention": False},
    "no discriminator": {"discriminator_weight": 0},
    "no contrastive loss": {"contrastive_weight": 0},
    "no count likelihoods": {"count_likelihoods": False},
    "no training (`lr=0`)": {"lr": 0, "max_epochs": 1},
    "RNA alone": {"modalities": ["rna"]},
}
SENSITIVITY = [{"n_latent": 16}, {"n_latent": 64}, {"lr": 3e-3}, {"contrastive_weight": 1}, {"batch_size": 128}]


def main() -> None:
    """Print the mean ARI of each variant on each set."""
    parser = options(__doc__)
    parser.add_argument("--sets", nargs="+", default=SIX_SETS)
    args, rows = parser.parse_args(), []
    changes = {f"`{name}={value}`": change for change in SENSITIVITY for name, value in change.items()}
    for data in args.sets:
        mdata = read_set(args.folder, data)
        truth = mdata.obs["cell_type"]
        for variant, settings in {**ABLATIONS, **changes}.items():
            for seed in range(args.seeds):
                fixed = {"n_clusters": truth.nunique(), "accelerator": args.accelerator, "progress_bar": False}
                mf.tl.scmcs(mdata, random_state=seed, **fixed, **settings)
                rows.append((variant, data, mf.metrics.ari(truth, mdata.obs["scmcs"])))
    table = pd.DataFrame(rows, columns=["variant", "set", "ari"]).pivot_table("ari", "variant", "set", sort=False)
    report(table.assign(mean=table.mean(axis=1)), args.output, "ablation", title=f"ARI, mean of {args.seeds} seeds")


if __name__ == "__main__":
    main()
