"""The machine: its devices, memory and threads, and the log."""
