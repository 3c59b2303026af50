"""Every constant that shapes the tree of clusters. docs/clusters.md gives the sensitivity to each."""

# The test. A split is real where the cells thin out between its sides, by this many standard errors.
SIGNIFICANCE = 2.0
# Sides whose squared distance is below this share of all cells' variance need a deeper valley.
# Without such a margin, any test finds ever fainter variants of a large type as cells are added.
MARGIN = 0.45
# A window's width, over the distance between the sides. A wider one has more cells, but blurs the valley.
WINDOW = 0.4
# A smaller group cannot be told from a few outliers, so it is joined to a neighbour before any other.
MIN_CELLS = 5

# The leaves: so many times the square root of the number of cells, which lets both their number and their size grow.
LEAVES_PER_ROOT = 2.5
# The neighbours of a cell whose edges say which groups touch; scanpy's default.
N_NEIGHBORS = 15

# The metric. The spread within types is measured in at most so many groups, about the number of types in a tissue.
N_GROUPS = 40
# Each direction's spread is raised by this share of the typical one, so that evening them out keeps faint ones faint.
SHRINKAGE = 0.15
# A direction counts as this power of the share of its variance that lies between groups.
EMPHASIS = 0.25
