"""Files from the Hugging Face Hub, against the models that their own libraries load from them."""

import pytest
import torch

from fxsize import inspect_checkpoint, load_checkpoint
from tests.checkpoints.nets import count, same

pytestmark = pytest.mark.hub


def download(repository):
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.hf_hub_download(repository, "model.safetensors")
    except Exception as error:
        pytest.skip(f"{repository} cannot be downloaded: {error}")


def test_minilm():
    transformers = pytest.importorskip("transformers")
    path = download(repository := "sentence-transformers/all-MiniLM-L6-v2")
    loaded = transformers.AutoModel.from_pretrained(repository)
    fresh = transformers.AutoModel.from_config(loaded.config)
    assert inspect_checkpoint(path, fresh).total_params == count(loaded.parameters()) == 22_713_216
    assert inspect_checkpoint(path).total_params == 22_713_216 + 512
    assert load_checkpoint(fresh, path, strict=False).unexpected == ["embeddings.position_ids"]
    assert same(fresh, loaded)


def test_resnet18():
    timm = pytest.importorskip("timm")
    path = download("timm/resnet18.a1_in1k")
    loaded = timm.create_model("resnet18.a1_in1k", pretrained=True)
    with torch.device("meta"):
        fresh = timm.create_model("resnet18")
    assert inspect_checkpoint(path, fresh).total_params == count(loaded.parameters()) == 11_689_512
    assert inspect_checkpoint(path).total_params == count(loaded.state_dict().values())
    load_checkpoint(fresh, path)
    assert same(fresh, loaded)
