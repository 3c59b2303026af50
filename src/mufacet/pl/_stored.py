"""The parts of stored results that plots read."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from mufacet._data.lookup import Data, as_list
from mufacet._data.names import find_features
from mufacet._results.stored import get_result
from mufacet._runtime.log import listing


def stored(data: Data, key: str, part: str, call: str | None = None) -> Any:
    """Return one entry of ``uns[key]``, which ``call`` writes."""
    result = get_result(data, key, call)
    if part not in result:
        raise KeyError(f"uns[{key!r}] has no {part!r}, only {listing(result)}. Pass the `key` of another result.")
    return result[part]


def rows_of(table: pd.DataFrame, column: str, wanted: str | Sequence[str] | None) -> pd.DataFrame:
    """Keep the rows with some values in a column, in the order asked for; ``None`` keeps all.

    Another spelling will do, unless it fits two of the values.
    """
    if wanted is None:
        return table
    names = [str(name) for name in as_list(wanted)]
    present = table[column].unique()
    positions = find_features(names, pd.DataFrame(index=present))
    absent = {name for name, position in zip(names, positions, strict=True) if position < 0}
    if absent or not names:
        raise KeyError(f"The result has no {column} {listing(sorted(absent))}, only {listing(present)}.")
    return pd.concat([table[table[column] == present[position]] for position in dict.fromkeys(positions)])
