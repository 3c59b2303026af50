"""Files: matrices on disk, saved models and users' tables."""
