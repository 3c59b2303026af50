"""Mathematics on arrays that the methods share."""
