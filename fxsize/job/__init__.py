"""A training or inference job: predicted by budget, run for real by measure."""
