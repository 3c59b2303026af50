"""Alternative clusterings of one embedding."""
