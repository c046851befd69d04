"""One rank of a data-parallel job."""
