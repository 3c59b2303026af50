"""From counts to the joint space: normalisation, PCA and batch correction."""
