"""Comparing a query with a reference: how its counts have drifted, what is new in it, and its labels."""
