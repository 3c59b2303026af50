"""From a MuData to one checked and aligned data set, read in chunks."""
