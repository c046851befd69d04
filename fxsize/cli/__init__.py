"""The fxsize command."""
