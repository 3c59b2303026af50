from numpy.typing import ArrayLike

from mufacet.metrics._overlap import Overlap


def ami(labels: ArrayLike, clusters: ArrayLike) -> float:
    """Score the agreement of two labellings by mutual information adjusted for chance (AMI).

    Parameters
    ----------
    labels, clusters
        Two labellings of the same cells. Series are paired by index. Cells that lack either label are left out.

    Returns
    -------
    float
        1 for the same partition, about 0 for chance.

    Examples
    --------
    >>> import mufacet as mf
    >>> round(mf.metrics.ami(["B", "B", "T", "T", "T"], [0, 0, 0, 1, 1]), 3)
    0.251
    """
    overlap = Overlap.of(labels, clusters)
    if overlap.is_one_to_one:
        return 1.0
    by_chance = overlap.expected_information()
    return (overlap.mutual_information() - by_chance) / (overlap.mean_entropy() - by_chance)
