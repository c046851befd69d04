import pytest
import torch


@pytest.fixture
def saved(tmp_path):
    """Writes an object with torch.save, and returns the path."""

    def save(value, name="file.pt", legacy=False, **options):
        torch.save(value, tmp_path / name, _use_new_zipfile_serialization=not legacy, **options)
        return tmp_path / name

    return save
