"""scMNMF: joint non-negative factors and clusters."""
