"""The quick start: ``python -m mufacet [FILE.h5mu]``."""

import argparse
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

import mufacet as mf
from mufacet._runtime.log import logger


def main(arguments: Sequence[str] | None = None) -> None:
    """Run both models and the facets on a file or on simulated cells, and save the result and a figure."""
    parser = argparse.ArgumentParser(prog="python -m mufacet", description=main.__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="a .h5mu file of raw counts; by default cells are simulated")
    parser.add_argument("--output", type=Path, default=Path("quickstart"), help="folder for the results (quickstart)")
    parser.add_argument("--n-clusters", type=int, help="number of clusters; by default it is chosen from the data")
    parser.add_argument("--batch-key", help="obs column whose effect is to be removed")
    options = parser.parse_args(arguments)
    result, figure = options.output / "result.h5mu", options.output / "clusterings.png"
    if options.file and not options.file.is_file():
        parser.error(f"there is no file {options.file}")
    if options.file and result.exists() and result.samefile(options.file):
        parser.error(f"the result would replace {options.file}; choose another --output")
    try:
        options.output.mkdir(parents=True, exist_ok=True)
        _analyze(options.file, options.n_clusters, options.batch_key, result, figure)
    except (ValueError, KeyError, OSError, MemoryError) as error:
        parser.exit(1, f"error: {error}\n")
    print(f"Wrote {result} and {figure}")


def _analyze(file: Path | None, n_clusters: int | None, batch_key: str | None, result: Path, figure: Path) -> None:
    # Imported here so that --help and a mistyped path are answered at once.
    import matplotlib.pyplot as plt
    import mudata as md

    mdata = md.read_h5mu(file) if file else mf.datasets.simulate(2000)
    mf.tl.scmcs(mdata, n_clusters=n_clusters, batch_key=batch_key)
    mf.tl.alternative_clusterings(mdata)
    mf.tl.scmnmf(mdata, n_clusters=n_clusters, batch_key=batch_key)
    mdata.write(result)
    mf.pl.clusterings(mdata, basis="X_scmcs", show=False)
    plt.savefig(figure, dpi=150, bbox_inches="tight")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", category=FutureWarning, module="mudata")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    main()
