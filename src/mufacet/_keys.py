"""The names under which results are stored."""

SCMCS = "scmcs"
SCMNMF = "scmnmf"
FACET = "facet"
IMPUTED = "imputed"
# The entry of a result that says which call wrote it, and what else that call wrote.
RECORD = "record"


def embedding(key: str) -> str:
    """Name the ``obsm`` entry that holds the embedding or subspace behind a clustering."""
    return f"X_{key}"


def confidence(key: str) -> str:
    """Name the ``obs`` column that holds each cell's confidence in a clustering."""
    return f"{key}_confidence"


def leaf(key: str) -> str:
    """Name the ``obs`` column that holds each cell's leaf in the tree of clusters."""
    return f"{key}_leaf"


def novelty(key: str) -> str:
    """Name the ``obs`` column that holds the probability that a cell is of no type that the reference knows."""
    return f"{key}_novelty"


def membership(key: str) -> str:
    """Name the ``obsm`` entry that holds soft cluster memberships."""
    return f"{key}_membership"


def modality_weights(key: str) -> str:
    """Name the ``obsm`` entry that holds each cell's weight of each modality."""
    return f"{key}_modality_weights"


def facet(key: str, number: int) -> str:
    """Name a facet's ``obs`` column; numbers start at 1."""
    return f"{key}_{number}"


def predicted(key: str, label: str) -> str:
    """Name the ``obs`` column of a transferred label."""
    return f"{key}_{label}".replace("/", "_")


def colors(column: str) -> str:
    """Name the ``uns`` entry in which scanpy keeps the colours of a column."""
    return f"{column}_colors"
