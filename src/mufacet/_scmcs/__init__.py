"""scMCs: the fused co-embedding and its decoders."""
