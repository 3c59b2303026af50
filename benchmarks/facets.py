"""Facets on the sets with two labellings, beside ClustPy's methods, and on simulations with planted facets.

    python benchmarks/facets.py FOLDER                        everything
    python benchmarks/facets.py FOLDER --parts sets --peers   mufacet alone on the real sets

The peers need `pip install clustpy`. They run on 30 principal components, and their scores are cached.
"""

import argparse
import json
import warnings
from collections.abc import Sequence

import mudata as md
import numpy as np
import pandas as pd
from common import HERE, TWO_LABEL_SETS, measured, options, read_set, report
from peers import components, counts
from scipy.optimize import linear_sum_assignment

import mufacet as mf

PEERS = ("Orth", "NrKmeans", "ENRC", "AutoNR")
SLOW_PEERS = ("ENRC", "AutoNR")
PARTS = ("repeats", "speed", "sets", "planted")
PLANTED = {
    "1: type": {"n_states": 1},
    "2: type, state": {"n_states": 2},
    "2: type, state in ATAC only": {"n_states": 2, "state_modalities": ["atac"]},
    "3: type, two states": {"n_states": [2, 3]},
}
UNTREATED = ("pbmc_10x10k", "pbmc_specter", "snare_adbrain", "cellmix_snare")
SPEED_SET = "pbmc_stim_adt"


def matched_ari(truths: Sequence[pd.Series], found: Sequence[np.ndarray]) -> list[float]:
    """Match clusterings one to one with labellings; a labelling that is left over scores 0."""
    scores = np.zeros((len(truths), max(len(truths), len(found))))
    for column, clusters in enumerate(found):
        scores[:, column] = [mf.metrics.ari(truth.to_numpy(), clusters) for truth in truths]
    return scores[linear_sum_assignment(scores, maximize=True)].tolist()


def facets(mdata: md.MuData, **keywords: object) -> list[np.ndarray]:
    """Run mufacet and give its clusterings."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        mf.tl.alternative_clusterings(mdata, **keywords)
    return [mdata.obs[name].to_numpy() for name in mdata.uns["facet"]["evidence"].index]


def principal_components(mdata: md.MuData, seed: int) -> np.ndarray:
    """Give the components of a set's one modality."""
    ((name, adata),) = counts(mdata).items()
    return np.asarray(components(adata, name, seed), dtype=np.float64)


def run_peer(name: str, points: np.ndarray, numbers: list[int], seed: int) -> list[np.ndarray]:
    """Run one of ClustPy's methods; AutoNR chooses its own numbers."""
    from clustpy.alternative import AutoNR, NrKmeans, OrthogonalClustering

    if name == "ENRC":
        from clustpy.deep import ENRC

        peer = ENRC(n_clusters=numbers, pretrain_epochs=30, clustering_epochs=30, random_state=seed)
        points = points.astype(np.float32)
    elif name == "NrKmeans":
        peer = NrKmeans(numbers, n_init=10, random_state=seed)
    elif name == "Orth":
        peer = OrthogonalClustering(numbers, random_state=seed)
    else:
        peer = AutoNR(random_state=seed)
    return list(peer.fit(points).labels_.reshape(len(points), -1).T)


def real_sets(arguments: argparse.Namespace) -> None:
    """Score every method on both labels of each set, and list the markers of kang_muscat's condition."""
    rows, chosen = [], []
    for name, columns in TWO_LABEL_SETS.items():
        for seed in range(arguments.seeds):
            mdata = read_set(arguments.folder, name)
            truths = [mdata.obs[column] for column in columns]
            numbers = [truth.nunique() for truth in truths]
            common = {"random_state": seed, "accelerator": arguments.accelerator}
            mf.tl.scmcs(mdata, progress_bar=False, **common)
            points = mdata.obsm["X_pca"] = principal_components(mdata, seed)

            guided = facets(mdata, n_clusters=numbers[1:], given=columns[0], **common)
            scores = {"mufacet, first label given": [np.nan, *matched_ari(truths[1:], guided)]}
            scores["mufacet, no numbers"] = matched_ari(truths, facets(mdata, **common))
            chosen.append((name, seed, str(mdata.uns["facet"]["evidence"]["n_clusters"].tolist())))
            scores["mufacet on PCA"] = matched_ari(truths, facets(mdata, n_clusters=numbers, use_rep="X_pca", **common))
            scores["mufacet, n_steps=0"] = matched_ari(truths, facets(mdata, n_clusters=numbers, n_steps=0, **common))
            scores["mufacet"] = matched_ari(truths, facets(mdata, n_clusters=numbers, **common))
            if name == "kang_muscat" and seed == 0:
                markers = mf.tl.explain_facets(mdata, n_top=10)["markers"].query("facet == 'facet_2'")
                listed = markers.groupby("group")["feature"].agg(", ".join).to_frame()
                report(listed, arguments.output, "facets_markers", title=f"Top markers of facet_2 in {name}")

            for peer in arguments.peers:
                if peer in SLOW_PEERS and seed >= arguments.slow_seeds:
                    continue
                cache = HERE / "cache" / f"facets_{peer}_{name}_{seed}.json"
                if not cache.exists():
                    cache.parent.mkdir(exist_ok=True)
                    cache.write_text(json.dumps(matched_ari(truths, run_peer(peer, points, numbers, seed))))
                scores[peer] = json.loads(cache.read_text())
            for method, pair in scores.items():
                rows += [(method, f"{name} {column}", score) for column, score in zip(columns, pair, strict=True)]

    results = pd.DataFrame(rows, columns=["method", "label", "ari"])
    for statistic in ("mean", "min"):
        table = results.pivot_table("ari", "method", "label", aggfunc=statistic)
        table = table.loc[results["method"].unique(), results["label"].unique()]
        title = f"Matched ARI, {statistic} of {arguments.seeds} seeds"
        report(table.assign(mean=table.mean(axis=1)), arguments.output, f"facets_{statistic}", title=title)
    table = pd.DataFrame(chosen, columns=["set", "seed", "clusters"]).pivot(index="set", columns="seed")["clusters"]
    report(table, arguments.output, "facets_chosen", title="Clusters in each facet, with no numbers given")


def repeats(arguments: argparse.Namespace) -> None:
    """Run both steps with many seeds and no numbers: on interferon, on a drug within donors, and on untreated cells."""
    runs = {"kang_8donors": (arguments.repeats, None), "gbm_panobinostat": (arguments.repeats // 4, "donor")}
    rows = []
    for name, (n_seeds, batch_key) in (runs | dict.fromkeys(UNTREATED, (arguments.repeats // 4, None))).items():
        mdata = read_set(arguments.folder, name)
        for seed in range(n_seeds):
            common = {"random_state": seed, "accelerator": arguments.accelerator}
            if seed % arguments.searches == 0:
                mf.tl.scmcs(mdata, batch_key=batch_key, progress_bar=False, **common)
            found = facets(mdata, **common)
            score = matched_ari([mdata.obs["condition"]], found)[0] if name in runs else np.nan
            rows.append((name, len(found) > 1, score))
            print(*rows[-1], flush=True)
    groups = pd.DataFrame(rows, columns=["set", "second", "ari"]).groupby("set", sort=False)
    columns = {"runs": ("second", "size"), "with a second facet": ("second", "sum")}
    table = groups.agg(**columns, **{"mean ARI": ("ari", "mean"), "lowest ARI": ("ari", "min")})
    report(table, arguments.output, "facets_repeats", title="The condition, with no numbers given")


def planted(arguments: argparse.Namespace) -> None:
    """Count how often the number of planted facets comes back."""
    rows = []
    for name, design in PLANTED.items():
        for seed in range(arguments.planted_seeds):
            mdata = mf.datasets.simulate(1500, random_state=seed, **design)
            truths = [labels for _, labels in mdata.obs.items() if labels.nunique() > 1]
            mf.tl.scmcs(mdata, progress_bar=False, random_state=seed, accelerator=arguments.accelerator)
            found = facets(mdata, random_state=seed, accelerator=arguments.accelerator)
            rows.append((name, len(found) == len(truths), np.mean(matched_ari(truths, found))))
    groups = pd.DataFrame(rows, columns=["planted", "right", "ari"]).groupby("planted")
    table = groups.agg(**{"right number of facets": ("right", "sum"), "matched ARI": ("ari", "mean")})
    report(table, arguments.output, "facets_planted", title=f"1,500 simulated cells, {arguments.planted_seeds} seeds")


def speed(arguments: argparse.Namespace) -> None:
    """Time mufacet and NrKmeans with 10 starts on the same components, each after a small run that loads it."""
    mdata = read_set(arguments.folder, SPEED_SET)
    numbers = [mdata.obs[column].nunique() for column in TWO_LABEL_SETS[SPEED_SET]]
    mdata.obsm["X_pca"] = principal_components(mdata, 0)
    methods = {
        "mufacet": lambda cells, seed: facets(
            cells, n_clusters=numbers, use_rep="X_pca", random_state=seed, accelerator=arguments.accelerator
        ),
        "NrKmeans": lambda cells, seed: run_peer("NrKmeans", cells.obsm["X_pca"], numbers, seed),
    }
    seconds = {}
    for name, run in methods.items():
        run(mdata[:500].copy(), 0)
        with measured() as cost:
            for seed in range(arguments.seeds):
                run(mdata, seed)
        seconds[name] = cost.seconds / arguments.seeds
    table = pd.Series(seconds, name="seconds").rename_axis("method").to_frame()
    table["times mufacet's"] = table["seconds"] / seconds["mufacet"]
    report(table, arguments.output, "facets_speed", title=f"From components to clusterings on {SPEED_SET}")


if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--repeats", type=int, default=20, help="runs on interferon, and on untreated cells (20)")
    parser.add_argument("--searches", type=int, default=1, help="of those, the runs that share an embedding (1)")
    parser.add_argument("--planted-seeds", type=int, default=10, help="number of seeds for the simulations (10)")
    parser.add_argument("--slow-seeds", type=int, default=1, help="number of seeds for ENRC and AutoNR (1)")
    parsed = parser.parse_args()
    for part, run_part in zip(PARTS, (repeats, speed, real_sets, planted), strict=True):
        if part in parsed.parts:
            run_part(parsed)
