"""The caller's model and inputs, turned into weightless copies."""
