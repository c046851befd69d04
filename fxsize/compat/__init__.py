"""Drop-in replacements for other summary tools."""
