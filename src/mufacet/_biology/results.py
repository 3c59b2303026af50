"""Tables stored in ``uns`` with the parameters that made them."""

from collections.abc import Mapping
from typing import Any

from mufacet._data.lookup import Data
from mufacet._results.writer import check_writable, write_uns


def check_key(data: Data, key_added: str | None) -> None:
    """Refuse, before any work, a key under which a table could not be stored or would replace a model's results."""
    if key_added is None:
        return
    check_writable(data, key_added)
    earlier = data.uns.get(key_added)
    if earlier is not None and not (isinstance(earlier, Mapping) and "table" in earlier):
        raise ValueError(f"uns[{key_added!r}] holds another kind of result. Choose another `key_added`.")


def store(data: Data, key_added: str | None, params: Mapping[str, Any], **tables: Any) -> list[str]:
    """Write tables to ``uns[key_added]``, unless that is ``None``."""
    return [] if key_added is None else write_uns(data, key_added, {"params": params, **tables})
