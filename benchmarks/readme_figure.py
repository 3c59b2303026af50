"""Draw the README's figure: python benchmarks/readme_figure.py FOLDER."""

import matplotlib.pyplot as plt
from common import HERE, options, read_set

import mufacet as mf


def main() -> None:
    """Find the facets of stimulated blood cells, and draw them beside the known labels."""
    mdata = read_set(options(__doc__).parse_args().folder, "kang_muscat")
    mf.tl.scmcs(mdata, progress_bar=False)
    mf.tl.alternative_clusterings(mdata)
    keys = ["facet_1", "facet_2", "cell_type", "condition"]
    mf.pl.clusterings(mdata, keys=keys, n_columns=4, show=False)
    plt.savefig(HERE.parent / "docs" / "figures" / "facets.png", dpi=80, bbox_inches="tight")


if __name__ == "__main__":
    main()
