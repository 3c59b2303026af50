"""Co-embeddings, alternative clusterings, imputation and factors for paired single-cell data."""

import lazy_loader

__version__ = "0.2.0"

# Names load on first use, because importing scvi-tools takes seconds.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
