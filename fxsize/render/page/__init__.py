"""The HTML report: one file that makes no network request."""
