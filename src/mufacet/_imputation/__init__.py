"""From an embedding back to an estimate of every feature."""
