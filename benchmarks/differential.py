"""False discoveries with donors shuffled between conditions, true ones without, and time, beside plain PyDESeq2."""

import logging
import time
import warnings

import numpy as np
import pandas as pd
from common import options, read_set, report
from mudata import MuData
from pydeseq2.dds import DeseqDataSet
from pydeseq2.ds import DeseqStats
from scipy.stats import false_discovery_control

import mufacet as mf

LEVEL = 0.05
GROUPS = {"covid_cite_liu": "cell_type", "kang_8donors": "cell_type_coarse"}
# The set, the condition that single donors keep, and the donors with both, only one and only the other.
SHUFFLES = {
    "14 against 29": ("covid_cite_liu", None, 0, 14, 29),
    "5 against 30": ("covid_cite_liu", None, 0, 5, 30),
    "3 against 3": ("covid_cite_liu", None, 0, 3, 3),
    "4 against 4": ("kang_8donors", "ctrl", 0, 4, 4),
    "2 against 2": ("kang_8donors", "ctrl", 0, 2, 2),
    "8 pairs": ("kang_8donors", None, 8, 0, 0),
    "4 pairs, 2 against 2": ("kang_8donors", "ctrl", 4, 2, 2),
}


def shuffled(obs: pd.DataFrame, kept: str | None, sizes: list[int], rng: np.random.Generator) -> pd.Series:
    """Deal donors into two conditions at random. Half of those with both have them swapped, to cancel the effect."""
    n_pairs, n_first, n_second = sizes
    donors = rng.permutation(obs["donor"].unique())
    sides = [*np.arange(n_pairs) % 2, *[0] * n_first, *[1] * n_second]
    side = obs["donor"].astype(str).map(dict(zip(donors, sides)))
    side = (side + obs["condition"].cat.codes) % 2 if n_pairs else side
    is_kept = obs["donor"].isin(donors[:n_pairs]) | (obs["condition"] == kept if kept else True)
    return side.map({0: "a", 1: "b"}).where(is_kept)


def plain_deseq(mdata: MuData, condition: str, groupby: str) -> int:
    """Count the genes that PyDESeq2 finds at its defaults in the same sums, adjusted over all groups."""
    keys = [mdata.obs[key] for key in (groupby, "donor", condition)]
    cells = mdata["rna"].to_df().groupby(keys, observed=True)
    pvalues = []
    for _, counts in cells.sum()[cells.size() >= 10].groupby(level=0, observed=True):
        samples = counts.index.to_frame(index=False).astype(str).set_axis(["group", "donor", "condition"], axis=1)
        sizes = samples["condition"].value_counts()
        if len(sizes) < 2 or sizes.min() < 2:
            continue
        counts = counts.loc[:, counts.sum() >= 10].set_axis(samples.index)
        design = "~donor + condition" if samples["donor"].duplicated().any() else "~condition"
        model = DeseqDataSet(counts=counts, metadata=samples, design=design, quiet=True, n_cpus=1)
        model.deseq2()
        test = DeseqStats(model, ["condition", *sizes.index], quiet=True, n_cpus=1)
        test.summary()
        pvalues.append(test.p_values.dropna())
    return int((false_discovery_control(pd.concat(pvalues)) < LEVEL).sum())


def found(test: str, mdata: MuData, condition: str, groupby: str, **more: object) -> int:
    """Count the discoveries of one of mufacet's tests."""
    table = getattr(mf.tl, test)(mdata, condition, sample_key="donor", groupby=groupby, key_added=None, **more)
    return int((table["pvalue_adj"] < LEVEL).sum())


def main() -> None:
    """Run the comparison."""
    parser = options(__doc__)
    parser.add_argument("--shuffles", type=int, default=20, help="shuffles of each design (20)")
    parser.add_argument("--peer-shuffles", type=int, default=5, help="of these, how many PyDESeq2 runs on (5)")
    args = parser.parse_args()
    logging.getLogger("mufacet").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    sets = {name: read_set(args.folder, name) for name in GROUPS}

    rng, rows = np.random.default_rng(0), []
    for design, (name, kept, *sizes) in SHUFFLES.items():
        mdata = sets[name]
        for shuffle in range(args.shuffles):
            mdata.obs["shuffled"] = shuffled(mdata.obs, kept, sizes, rng)
            for test in ("differential_expression", "differential_abundance"):
                rows.append((name, design, test, found(test, mdata, "shuffled", GROUPS[name])))
            if shuffle < args.peer_shuffles and design in ("14 against 29", "4 against 4"):
                rows.append((name, design, "PyDESeq2", plain_deseq(mdata, "shuffled", GROUPS[name])))
    runs = pd.DataFrame(rows, columns=["data", "design", "test", "n"]).groupby(["data", "design", "test"], sort=False)
    table = runs["n"].agg(runs="size", with_any=np.count_nonzero, median="median", most="max")
    report(table, args.output, "differential_null", title="Discoveries with donors shuffled", digits=1)

    methods = {
        "mufacet": lambda *given: found("differential_expression", *given, modalities=["rna"]),
        "PyDESeq2": plain_deseq,
    }
    true = {}
    for name, groupby in GROUPS.items():
        for method, run in methods.items():
            start = time.process_time()
            true[name, method] = {"genes": run(sets[name], "condition", groupby), "CPU s": time.process_time() - start}
    table = pd.DataFrame(true).T.rename_axis(["data", "method"])
    report(table, args.output, "differential", title="Genes found with the true conditions", digits=1)


if __name__ == "__main__":
    main()
