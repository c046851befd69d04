"""Searches over budgets: the largest size that fits, and what to change."""
