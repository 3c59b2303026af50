"""The distances between all pairs of clustered points, a block at a time."""

from collections.abc import Iterator

import numpy as np

# A block should stay in the processor's cache, but have enough rows for a fast product.
_BLOCK_ENTRIES = 2**19
_MIN_ROWS = 16


class Distances:
    """Points sorted by cluster; ``sizes`` and ``ends`` delimit the clusters."""

    def __init__(self, points: np.ndarray, codes: np.ndarray) -> None:
        self.sizes = np.unique(codes, return_counts=True)[1]
        self.ends = np.cumsum(self.sizes)
        points = points[np.argsort(codes, kind="stable")] - points.mean(axis=0)
        norms, ones = np.vecdot(points, points), np.ones(len(points))
        # The product of these two is the squared distance, with no further pass over a block.
        self._left, self._right = np.column_stack([-2 * points, norms, ones]), np.column_stack([points, ones, norms])

    def squared(self, cluster: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yield a row, with the squared distances from a run of the cluster's points to all points, both from there on.

        Rounding can leave a value just below 0. Each block is overwritten by the next.
        """
        n, end = len(self._left), self.ends[cluster]
        first = end - self.sizes[cluster]
        step = min(max(_MIN_ROWS, _BLOCK_ENTRIES // n), end - first)
        buffer = np.empty(step * (n - first))
        for start in range(first, end, step):
            left, right = self._left[start : min(start + step, end)], self._right[start:]
            block = np.matmul(left, right.T, out=buffer[: len(left) * len(right)].reshape(len(left), -1))
            np.fill_diagonal(block, 0)
            yield start, block
