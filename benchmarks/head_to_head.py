"""tl.scmcs against MultiVI and totalVI at their defaults, in one run: python benchmarks/head_to_head.py FOLDER.

Times run from raw counts in memory to the result, and leave out imports. Ours includes clustering and the peer's does
not. A peer that finishes also fills the cache of accuracy.py.
"""

import json
from pathlib import Path

import pandas as pd
from accuracy import cache_entry, run_model, run_peer
from common import isolated, options, report

import mufacet as mf


def peer_after_imports(file: Path, seeds: range, accelerator: str, max_seconds: float | None) -> list[dict]:
    """Run the peer, and have Lightning stop its training after ``max_seconds``."""
    import scvi  # noqa: F401

    return run_peer(file, "scvi", seeds, accelerator, **({"max_time": {"seconds": max_seconds}} if max_seconds else {}))


def main() -> None:
    """Run the benchmark."""
    parser = options(__doc__)
    parser.add_argument("--sets", nargs="+", default=["cellmix_snare", "pbmc_10x10k"])
    parser.add_argument("--stop-at", type=float, help="stop the peer at this multiple of our time, for a lower bound")
    args = parser.parse_args()
    mf.tl.scmcs(mf.datasets.simulate(100), n_clusters=4, max_epochs=1, progress_bar=False, accelerator=args.accelerator)

    seeds, rows = range(args.seeds), []
    for name in args.sets:
        file = args.folder / f"{name}.h5mu"
        ours = pd.DataFrame(run_model(file, "scmcs", seeds, args.accelerator, False)).mean()
        row = {"set": name, "tl.scmcs, s": ours["seconds"], "tl.scmcs, ARI": ours["ARI"]}
        limit = args.stop_at and args.stop_at * ours["seconds"]
        status, result = isolated(peer_after_imports, file, seeds, args.accelerator, limit)
        if status == "ok":
            theirs = pd.DataFrame(result).mean(numeric_only=True)
            row |= {"peer, s": theirs["seconds"], "speed ratio": theirs["seconds"] / ours["seconds"]}
            if limit and theirs["seconds"] >= limit:
                row["peer"] = "stopped unfinished, so the ratio is a lower bound"
            else:
                row |= {"peer, ARI": theirs["ARI"], "peer": "finished"}
                cache_entry(file, "scvi", seeds).write_text(json.dumps(result))
        else:
            row["peer"] = f"{status}: {result}"
        rows.append(row)
        print(row, flush=True)
    report(pd.DataFrame(rows).set_index("set"), args.output, "head_to_head", title="Against MultiVI or totalVI")


if __name__ == "__main__":
    main()
