"""Reading, matching, loading and saving checkpoints."""
