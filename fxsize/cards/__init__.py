"""The table of cards and its lookup."""
