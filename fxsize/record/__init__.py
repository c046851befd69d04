"""Runs code on meta tensors as if on the target, and records each allocation."""
