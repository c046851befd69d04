"""Frozen records that the pipeline produces, and their JSON form."""
