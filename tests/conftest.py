import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared_data() -> Path:
    """The folder of public benchmark data, which is not part of the repository."""
    folder = Path(os.environ.get("MUFACET_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"no benchmark data in {folder}; set MUFACET_DATA to its folder")
    return folder
