"""All that a trained scMCs model has learned."""

from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mufacet._cluster.clustering import Clustering
from mufacet._data.chunk import Chunk, Kind
from mufacet._embedding.joint import JointSpace
from mufacet._imputation.imputer import Imputer
from mufacet._runtime.devices import row_blocks
from mufacet._scmcs.encoder import CountEncoder, columns_of
from mufacet._scmcs.networks import Fusion
from mufacet._scmcs.options import NetworkOptions

BANK_SIZE = 1_024


class SCMCSModule(nn.Module):
    """The joint reduction, the fusion network, the cluster rule and the imputer."""

    def __init__(self, kinds: dict[str, Kind], widths: list[int], settings: dict[str, Any]) -> None:
        super().__init__()
        self.kinds, self.settings = kinds, NetworkOptions(**settings)
        self.joint = JointSpace(kinds)
        self.encoders: Any = nn.ModuleList(
            CountEncoder(own, sum(widths)) for own in columns_of(widths) if self.settings.count_encoders
        )
        scales = [self.settings.individual_weights.get(name, 1.0) for name in kinds]
        self.fusion = Fusion(widths, scales, self.settings)
        self.clusters = Clustering()
        self.imputer = Imputer(kinds, dict.fromkeys(kinds, True))

    @property
    def config(self) -> dict[str, Any]:
        """The arguments that build an empty module of this shape."""
        return {"kinds": self.kinds, "widths": self.fusion.widths, "settings": asdict(self.settings)}

    @torch.no_grad()
    def encode(self, cells: Chunk, drift: dict[str, np.ndarray]) -> Tensor:
        """Give cells by modalities by joint columns: each modality's scores, with what it predicts of the others'."""
        parts = zip(self.encoders, self.joint.pcas.items(), strict=True)
        return torch.stack(
            [encoder.encode(pca, cells.counts[name], drift[name]) for encoder, (name, pca) in parts], dim=1
        )

    def scores(self, cells: Chunk, drift: dict[str, np.ndarray]) -> list[Tensor]:
        """Give each modality's scores, as its count encoder corrects them."""
        if not self.encoders:
            return self.joint.scores(cells)
        return [
            part[:, encoder.own]
            for part, encoder in zip(self.encode(cells, drift).unbind(1), self.encoders, strict=True)
        ]

    @torch.no_grad()
    def fix_bank(self, points: Tensor, batch_size: int, seed: int) -> None:
        """End training: from now on cells attend to a fixed sample of these."""
        if self.fusion.attention is not None:
            rows = torch.randperm(len(points), generator=torch.Generator().manual_seed(seed))[:BANK_SIZE]
            self.fusion.attention.remember(self.fusion.encode(points[rows]), min(batch_size, len(points)))
        self.eval()

    @torch.no_grad()
    def embed(self, points: Tensor) -> Tensor:
        """Give the co-embedding of points in the joint space."""
        self.eval()
        blocks = row_blocks(len(points), 4 * BANK_SIZE * len(self.kinds), points.device)
        return torch.cat([self.fusion(points[rows]).embedding for rows in blocks])

    def embed_signal(self, points: Tensor) -> Tensor:
        """Embed without the components that are only noise, from which imputation would invent structure."""
        return self.embed(points * (self.joint.reliability > 0))
