"""Clustering accuracy of both models beside their peers: python benchmarks/accuracy.py FOLDER.

Each file needs raw counts in modalities named rna, atac or adt, and labels in obs["cell_type"]. Every method is told
the true number of clusters. Our models are fitted once a seed. A peer is fitted once, cut with each seed, and given
the better of k-means and Leiden on each set. Peers' results, failures too, are cached by the file's contents.
"""

import hashlib
import json
import time
from pathlib import Path

import matplotlib.pyplot as plt
import mudata as md
import numpy as np
import pandas as pd
import peers
from common import HERE, MODELS, SIX_SETS, isolated, options, report

import mufacet as mf

SCORES = {"ARI": mf.metrics.ari, "NMI": mf.metrics.nmi, "AMI": mf.metrics.ami, "ACC": mf.metrics.accuracy}
NAMES = {"scmcs": "scMCs", "scmnmf": "scMNMF"} | {key: name for key, (name, _) in peers.PEERS.items()}


def scores(labels: pd.Series, clusters: np.ndarray | pd.Series) -> dict[str, float]:
    """Score one clustering."""
    return {name: float(score(labels, clusters)) for name, score in SCORES.items()}


def run_model(file: Path, method: str, seeds: range, accelerator: str, choose_number: bool) -> list[dict]:
    """Fit one of our models with each seed."""
    mdata, fit, rows = md.read_h5mu(file), getattr(mf.tl, method), []
    labels = mdata.obs["cell_type"]
    n_clusters = None if choose_number else labels.nunique()
    for seed in seeds:
        start = time.perf_counter()
        fit(mdata, n_clusters=n_clusters, accelerator=accelerator, progress_bar=False, random_state=seed)
        seconds, found = time.perf_counter() - start, mdata.obs[method]
        rows.append({"seed": seed, "seconds": seconds, "clusters": found.nunique(), **scores(labels, found)})
    return rows


def run_peer(file: Path, method: str, seeds: range, accelerator: str, **training: object) -> list[dict]:
    """Fit a peer, and score the better way of cutting its result."""
    mdata = md.read_h5mu(file)
    labels, start = mdata.obs["cell_type"], time.perf_counter()
    representation = peers.PEERS[method][1](mdata, 0, accelerator, **training)
    seconds = time.perf_counter() - start
    candidates = [
        [
            {"seed": seed, "seconds": seconds, "clusters": len(set(found)), "cut": cut, **scores(labels, found)}
            for seed, found in zip(seeds, by_seed)
        ]
        for cut, by_seed in peers.clusterings(representation, labels.nunique(), seeds).items()
    ]
    return max(candidates, key=lambda rows: sum(row["ARI"] for row in rows))


def cache_entry(file: Path, method: str, seeds: range) -> Path:
    """Name the file that holds a peer's result on these data."""
    digest = hashlib.sha256(file.read_bytes()).hexdigest()[:12]
    (HERE / "cache").mkdir(exist_ok=True)
    return HERE / "cache" / f"{file.stem}-{digest}-{method}-{len(seeds)}.json"


def peer_rows(file: Path, method: str, seeds: range, accelerator: str, timeout: float, use: str) -> list[dict]:
    """Give a peer's cached result, or run it in a process of its own."""
    entry = cache_entry(file, method, seeds)
    if entry.exists() and use != "rerun":
        return json.loads(entry.read_text())
    if use == "cached":
        return [{"status": "not run"}]
    status, result = isolated(run_peer, file, method, seeds, accelerator, timeout=timeout)
    rows = result if status == "ok" else [{"status": status, "cause": result}]
    if status != "not installed":
        entry.write_text(json.dumps(rows))
    return rows


def summary(runs: pd.DataFrame, score: str) -> pd.DataFrame:
    """Tabulate mean scores, methods by sets, with the reason in place of a score that is missing."""
    by_cell = runs.groupby(["method", "set"], sort=False)
    means = by_cell[score].mean().unstack(sort=False)
    table = means.astype(object).where(means.notna(), by_cell["status"].first().unstack(sort=False))
    by_seed = runs.pivot_table(score, "method", "seed")
    table["Mean"] = means.mean(axis=1, skipna=False)
    table["Range of the mean over seeds"] = (by_seed.max(axis=1) - by_seed.min(axis=1)).where(table["Mean"].notna())
    return table


def box_plots(runs: pd.DataFrame, path: Path) -> None:
    """Draw each method's scores over the sets, a point for each set."""
    means = runs.groupby(["method", "set"], sort=False)[list(SCORES)].mean().dropna().reset_index()
    n_done, n_sets = means.groupby("method")["set"].transform("size"), runs["set"].nunique()
    means["method"] += [f" ({n} of {n_sets} sets)" if n < n_sets else "" for n in n_done]
    mf.pl.metrics(means, by="method", metrics=list(SCORES), show=False)
    plt.savefig(path, dpi=150, bbox_inches="tight")


def main() -> None:
    """Run the benchmark."""
    parser = options(__doc__)
    parser.add_argument(
        "--sets", nargs="+", help="file stems; by default the six sets if all are there, else every file"
    )
    parser.add_argument("--methods", nargs="+", choices=NAMES, default=list(NAMES))
    parser.add_argument(
        "--peers", choices=["missing", "cached", "rerun"], default="missing", help="which to run or use"
    )
    parser.add_argument("--timeout", type=float, default=3600, help="seconds for one peer on one set (3600)")
    parser.add_argument("--choose-number", action="store_true", help="let our models choose the number of clusters")
    args = parser.parse_args()
    present = sorted(file.stem for file in args.folder.glob("*.h5mu"))
    sets = args.sets or (SIX_SETS if set(SIX_SETS) <= set(present) else present)
    if not sets or set(sets) - set(present):
        parser.error(f"{args.folder} holds these .h5mu files: {', '.join(present) or 'none'}")

    seeds, rows = range(args.seeds), []
    for method in args.methods:
        for name in sets:
            file = args.folder / f"{name}.h5mu"
            if method in MODELS:
                found = run_model(file, method, seeds, args.accelerator, args.choose_number)
            else:
                found = peer_rows(file, method, seeds, args.accelerator, args.timeout, args.peers)
            blank = {"method": NAMES[method], "set": name, "status": "ok", "seed": 0} | dict.fromkeys(SCORES, np.nan)
            rows += [blank | row for row in found]
            print(NAMES[method], name, *(f"{row['ARI']:.3f}" if "ARI" in row else row for row in found), flush=True)

    runs, stem = pd.DataFrame(rows), "accuracy_chosen_number" if args.choose_number else "accuracy"
    for score in ("ARI", "NMI"):
        report(summary(runs, score), args.output, f"{stem}_{score.lower()}", title=f"{score}, {args.seeds} seeds")
    # Cached times come from other runs, and cannot be compared.
    runs.drop(columns="seconds", errors="ignore").to_csv(args.output / f"{stem}.csv", index=False, float_format="%.4f")
    if runs["ARI"].notna().any():
        box_plots(runs, args.output / f"{stem}.png")


if __name__ == "__main__":
    main()
