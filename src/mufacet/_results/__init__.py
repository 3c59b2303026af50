"""Results in a MuData: the one writer, and finding them again."""
