"""One modality's leading components, and how much of each is signal."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from mufacet._data.chunk import Counts
from mufacet._embedding.normalization import Normalizer, feature_moments
from mufacet._fitted import Fitted
from mufacet._linalg.neighbors import neighbor_graph
from mufacet._linalg.scaled_pattern import Normalized
from mufacet._linalg.svd import randomized_svd

N_COMPONENTS = {"rna": 40, "atac": 24, "adt": 40, "other": 24}
OVERSAMPLING = 8
N_POWER_STEPS = 5
# More are taken while the last ones still part types. This many keep thousands of types apart.
MAX_COMPONENTS = 160
# Below this, what neighbours share of a component cannot be told from chance.
MIN_RELIABILITY = 0.3
# The neighbour that is compared. A few copies of one cell are no type.
N_ALIKE = 10


def noise_variance(variances: Tensor, total: float, n_cells: int, n_features: int) -> float:
    """Estimate the noise per feature from the variance outside the components that stand clear of it."""
    edge = (1 + (n_features / n_cells) ** 0.5) ** 2
    # With few features nearly all components would count as signal, and leave nothing to estimate from.
    leading = variances[: min(n_cells, n_features) // 2]
    noise = total / n_features
    for _ in range(10):
        signal = leading[leading > edge * noise]
        noise = max((total - float(signal.sum())) / (n_features - len(signal)), 1e-6 * total / n_features, 1e-30)
    return noise


def spike_reliability(variances: Tensor, n_cells: int, n_features: int) -> Tensor:
    """Give the squared correlation of each component's scores with the truth, by the spiked covariance model.

    ``variances`` are in units of the noise. Below the Marchenko-Pastur edge a component is noise, and gets 0.
    """
    aspect = n_features / n_cells
    excess = variances - 1 - aspect
    spike = (excess + (excess**2 - 4 * aspect).clamp_min(0).sqrt()) / 2
    # The largest noise component scatters round the edge, so one at least must lie well beyond it.
    margin = 1.05 + 4 * min(n_cells, n_features) ** (-2 / 3)
    has_signal = variances.max() > margin * (1 + aspect**0.5) ** 2
    return torch.where(has_signal & (spike > aspect**0.5), (1 - aspect / spike**2) / (1 + 1 / spike), 0)


class PCA(Fitted):
    """Principal components of a normalised modality, with scores of unit variance."""

    mean: Tensor
    loadings: Tensor
    variances: Tensor
    noise: Tensor
    reliability: Tensor

    def __init__(self) -> None:
        super().__init__("mean", "loadings", "variances", "noise", "reliability")
        self.normalizer = Normalizer()

    def fit_transform(self, counts: Counts, seed: int, values: Normalized | None = None) -> Tensor:
        """Find the components by randomised subspace iteration, and give the scores.

        ``values`` is what the normaliser gave, if it has been fitted already.
        """
        device = self.mean.device
        values = values or self.normalizer.fit_transform(counts)
        features = self.normalizer.features.numpy(force=True)
        mean, square = feature_moments(counts, values, features)
        self.mean = torch.as_tensor(mean, dtype=torch.float32, device=device)
        centered = _Centered(values, counts, features, self.mean)
        variances = self.mean.new_tensor(np.maximum(square - mean**2, 1e-6 * square))
        n_wanted = N_COMPONENTS[counts.kind]
        scores = self._decompose(centered, counts, variances, n_wanted, seed)
        while scores.shape[1] == n_wanted < MAX_COMPONENTS and _holds_more_types(scores, self.reliability, counts):
            n_wanted = min(2 * n_wanted, MAX_COMPONENTS)
            scores = self._decompose(centered, counts, variances, n_wanted, seed)
        n_kept = max(N_COMPONENTS[counts.kind], int((self.reliability > 0).sum()) + OVERSAMPLING)
        self.loadings = self.loadings[:, :n_kept].contiguous()
        self.variances, self.reliability = self.variances[:n_kept], self.reliability[:n_kept]
        return self._completed(scores[:, :n_kept].contiguous(), counts, centered.panels)

    def _decompose(
        self, centered: "_Centered", counts: Counts, feature_variances: Tensor, n_wanted: int, seed: int
    ) -> Tensor:
        """Learn up to ``n_wanted`` components with their reliability, and give the scores in their own units."""
        n_cells, n_features = int(counts.measured.sum()), len(self.mean)
        # Depth moves a binary profile along the mean profile, so that direction is left out.
        depth_axis = normalize(self.mean, dim=0)[:, None] * (counts.kind == "atac" and n_features > 2)

        def feature_side(cell_side: Tensor) -> Tensor:
            product = centered.transposed_times(cell_side)
            return product - depth_axis @ (depth_axis.T @ product)

        n_kept = max(1, min(n_wanted, n_features, n_cells - 1))
        width = min(n_kept + OVERSAMPLING, n_features, n_cells)
        start = torch.randn(len(counts.panel), width, generator=torch.Generator().manual_seed(seed))
        _, right = randomized_svd(centered.times, feature_side, start.to(self.mean.device), N_POWER_STEPS)
        squares = right.square().sum(0)
        n_kept = min(n_kept, max(1, int((squares > 1e-6 * squares[0]).sum())))
        loadings = normalize(right[:, :n_kept], dim=0)
        self.loadings = loadings * loadings.gather(0, loadings.abs().argmax(0, keepdim=True)).sign()

        scores = centered.times(self.loadings)
        self.variances = (scores.square().sum(0) / n_cells).clamp_min(1e-12)
        self.noise = self.mean.new_tensor(
            noise_variance(self.variances, float(feature_variances.sum()), n_cells, n_features)
        )
        # Features differ in noise, so a component is judged by its summed squared correlations with them, for which
        # the law of pure noise is known.
        precision = 1 / feature_variances.clamp_min(1e-30)
        strength = ((feature_side(scores) / n_cells).square() * precision[:, None]).sum(0) / self.variances
        noise = noise_variance(strength, n_features, n_cells, n_features)
        # What is left of a component must stand clear of the noise once depth is accounted for.
        beyond_depth = 1 if counts.kind == "adt" else 1 - _share_following_depth(scores, counts)
        self.reliability = spike_reliability(strength * beyond_depth / noise, n_cells, n_features)
        if counts.kind == "atac":
            # A gene programme may well go with the size of a cell; the number of open peaks is mostly technical.
            self.reliability *= beyond_depth
        return scores

    def transform(self, counts: Counts, values: Normalized | None = None) -> Tensor:
        """Give the scores, which are zero for cells that lack the modality; ``values`` spares normalising again."""
        features = self.normalizer.features.numpy(force=True)
        centered = _Centered(values or self.normalizer.transform(counts), counts, features, self.mean)
        return self._completed(centered.times(self.loadings), counts, centered.panels)

    def _completed(self, scores: Tensor, counts: Counts, panels: Tensor) -> Tensor:
        """Add what the features outside a cell's panel are expected to contribute, as in probabilistic PCA."""
        identity = torch.eye(scores.shape[1], device=scores.device)
        noise_share = (self.noise / self.variances).clamp(1e-3, 1)
        for code in np.flatnonzero(~panels.all(1).numpy(force=True)):
            seen = self.loadings[panels[code]]
            gram = seen.T @ seen
            rows = torch.as_tensor(counts.panel == code, device=scores.device)
            scores[rows] = torch.linalg.solve(gram + (identity - gram) * noise_share, scores[rows].T).T
        return scores / self.variances.sqrt()


def _holds_more_types(scores: Tensor, reliability: Tensor, counts: Counts) -> bool:
    """Tell whether even the last components part types, so that further ones would too.

    Deep counts have many reliable components within each type. Only those that part types are shared with cells
    that are near in the leading half.
    """
    if reliability[-1] < MIN_RELIABILITY:
        return False
    scores, half = scores[counts.measured], scores.shape[1] // 2
    nearest, last = neighbor_graph(scores[:, :half].contiguous(), N_ALIKE)[0][:, -1], scores[:, -OVERSAMPLING:]
    shared = float((last * last[nearest]).sum() / last.square().sum())
    return shared > float(reliability[-OVERSAMPLING:].mean()) / 2


def _share_following_depth(scores: Tensor, counts: Counts) -> Tensor:
    """Give each component's squared correlation with the log number of features detected."""
    depth = scores.new_tensor(np.log(np.diff(counts.matrix.indptr)[counts.measured]))
    return (normalize(depth - depth.mean(), dim=0, eps=1e-3) @ normalize(scores[counts.measured], dim=0)).square()


class _Centered:
    """A sparse matrix less the feature means, with zeros where nothing was measured; never made dense."""

    def __init__(self, values: Normalized, counts: Counts, features: np.ndarray, mean: Tensor) -> None:
        self.matrix = values
        self.panels = torch.as_tensor(counts.panels[:, features], device=mean.device)
        self.means = self.panels * mean
        self.members = torch.as_tensor(counts.panel[:, None] == np.arange(len(self.panels))).to(mean)

    def times(self, dense: Tensor) -> Tensor:
        return self.matrix @ dense - self.members @ (self.means @ dense)

    def transposed_times(self, dense: Tensor) -> Tensor:
        return self.matrix.T @ dense - self.means.T @ (self.members.T @ dense)
