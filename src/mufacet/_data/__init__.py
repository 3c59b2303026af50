"""MuData in, results out, and saving."""
