"""What a user must be told of their batches: the modalities that were set aside, and the matches in doubt."""

import warnings
from collections.abc import Mapping, Sequence

import pandas as pd

from mufacet._embedding.joint import JointSpace
from mufacet._embedding.registration import Doubt
from mufacet._runtime.log import listing

_FAILED = "modality set aside"
_FINDINGS = {Doubt.BENT: "unlike types matched", Doubt.UNCONFIRMED: "match unconfirmed", Doubt.HELD: "left in place"}
_MESSAGES = {
    _FAILED: "In {levels} of obs[{column!r}], {modality!r} does not follow the cell types that the other modalities "
    "show, as when a staining has failed. It gets no weight there, and is filled in from the other batches. To use it "
    "all the same, pass `modality_weights=`.",
    _FINDINGS[Doubt.BENT]: "Some cells in {levels} of obs[{column!r}] differ from their match in other batches as much "
    "as related types do, as is usual between studies, species or treatments. They were joined. If each of two related "
    "types is in one batch only, they may now be one cluster; to check, compare markers between batches.",
    _FINDINGS[Doubt.UNCONFIRMED]: "Batch and cell type cannot be told apart in {levels} of obs[{column!r}]: there are "
    "too few types to compare, and the cells were moved far to meet other batches. If they are of a type that those "
    "lack, the type is now lost. Then leave {column!r} out or, for a sorted library, give it the batch of an "
    "unsorted one from the same run.",
    _FINDINGS[Doubt.HELD]: "Batch and cell type cannot be told apart in {levels} of obs[{column!r}]: the cells seem to "
    "be of a type that the other batches lack, so they were not moved onto any. A cluster of these cells alone may "
    "still be a batch effect. Check its markers.",
}


def batch_findings(joint: JointSpace, levels: Mapping[str, Sequence[str]]) -> pd.DataFrame:
    """List what was set aside or is in doubt, given the names of each categorical covariate's ``levels``."""
    found = [(0, level, joint.names[own], _FAILED) for level, own in (joint.samples.trust == 0).nonzero().tolist()]
    found += [(*key, "", _FINDINGS[doubt]) for key, doubt in sorted(joint.alignment.levels.items()) if doubt]
    columns = list(levels)
    # Levels with no name, such as a query's where the reference had no batches, cannot be listed.
    rows = [
        (columns[column], levels[columns[column]][level], *rest)
        for column, level, *rest in found
        if column < len(columns) and level < len(levels[columns[column]])
    ]
    return pd.DataFrame(rows, columns=["column", "level", "modality", "finding"])


def warn_of_batches(findings: pd.DataFrame) -> None:
    """Give one warning for each kind of finding in each column."""
    for (column, modality, finding), rows in findings.groupby(["column", "modality", "finding"], sort=False):
        message = _MESSAGES[finding].format(column=column, modality=modality, levels=listing(rows["level"]))
        warnings.warn(message, stacklevel=3)


def warn_of_query(findings: pd.DataFrame, seen: Mapping[str, Sequence[str]]) -> None:
    """Warn of a query's unseen batches. That it is of another study is no news, and its cells get a novelty score."""
    is_new = [level not in seen[column] for column, level in zip(findings["column"], findings["level"], strict=True)]
    warn_of_batches(findings[(findings["finding"] != _FINDINGS[Doubt.BENT]) & pd.Series(is_new, dtype=bool)])
