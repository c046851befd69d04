"""Made-up images, video and audio for a transformers model."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxsize.cli.models.recipe import Sizes
from fxsize.cli.models.weightless import build_weightless
from fxsize.errors import OptionError
from fxsize.prepare.inputs import Input
from fxsize.results.base import Note

_USUAL_SIDE = {"object-detection": 800, "semantic-segmentation": 512}
_USUAL_SECONDS = 10.0
_SAMPLES_PER_SECOND = 16_000
_SPECTROGRAM_FRAMES_PER_SECOND = 100
_PATCHES_PER_SIDE = 32  # for models that take any resolution


def setting(configs: Sequence[Any], *names: str) -> Any:
    """The first of these fields that one of the configurations has."""
    values = (getattr(config, name, None) for config in configs for name in names)
    return next((value for value in values if value is not None), None)


def _parts(config: Any, *names: str) -> list[Any]:
    """The named parts of a configuration that exist, and then the whole."""
    return [*filter(None, (getattr(config, name, None) for name in names)), config]


def _pair(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        return size["height"], size["width"]
    return (size, size) if isinstance(size, int) else (size[-2], size[-1])


def _vision(config: Any) -> list[Any]:
    return _parts(config, "vision_config", "encoder")


def _channels(config: Any) -> int:
    return setting(_vision(config), "num_channels", "in_channels", "in_chans") or 3


def image_inputs(model: Any, task: str, batch: int, asked: Sizes) -> tuple[dict[str, Any], Sizes]:
    """For a model whose main input is an image or a clip."""
    configs, accepted = _vision(model.config), inspect.signature(model.forward).parameters
    usual = _pair(setting(configs, "image_size", "crop_size") or _USUAL_SIDE.get(task, 224))
    resolution = asked.resolution or usual
    name = "pixel_values" if "pixel_values" in accepted else "pixel_values_videos"
    frames = setting(configs, "num_frames", "frames_per_clip")
    frames = frames and (asked.frames or frames)
    kwargs: dict[str, Any] = {name: Input((batch, *([frames] if frames else []), _channels(model.config), *resolution))}
    if resolution != usual and "interpolate_pos_encoding" in accepted:
        kwargs["interpolate_pos_encoding"] = True
    return kwargs, Sizes(resolution=resolution, frames=frames)


def audio_inputs(model: Any, name: str, batch: int, asked: Sizes) -> tuple[dict[str, Any], Sizes]:
    configs = _parts(model.config, "encoder_config", "audio_config", "encoder")
    bins = setting(configs, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", "feature_size")
    seconds = asked.seconds or _USUAL_SECONDS
    frames = round(seconds * _SPECTROGRAM_FRAMES_PER_SECOND)
    if name == "input_values" and bins and setting(configs, "frequency_stride"):  # a spectrogram cut into patches
        return {name: Input((batch, setting(configs, "max_length"), bins))}, Sizes()
    if name == "input_values":
        rate = setting(configs, "sampling_rate") or _SAMPLES_PER_SECOND
        channels = setting(configs, "audio_channels")
        return {name: Input((batch, *([channels] if channels else []), round(seconds * rate)))}, Sizes(seconds=seconds)
    if not bins:
        raise OptionError(f"fxsize cannot make up {name} for {type(model).__name__}. Give it with --input.")
    window = setting(configs, "max_source_positions")
    if window and setting(configs, "num_mel_bins"):  # padded to a fixed window, which a convolution halves
        return {name: Input((batch, bins, 2 * window))}, Sizes()
    if setting(configs, "feature_projection_input_dim"):  # frames come stacked in pairs
        frames //= 2
    return {name: Input((batch, frames, bins))}, Sizes(seconds=seconds)


@dataclass(frozen=True)
class PromptImages:
    """The images of a batch of prompts. In each prompt, `placeholders` copies of `token` stand for `count` images."""

    kwargs: dict[str, Any]
    sizes: Sizes
    count: int = 0
    token: int = 0
    placeholders: int = 0


def prompt_images(model: Any, batch: int, asked: Sizes, note: Callable[[Note], None]) -> PromptImages:
    """Families lay images out differently. Each layout is tried on the vision tower, which also counts the tokens."""
    count = 1 if asked.images is None else asked.images
    token = setting([model.config], "image_token_id", "image_token_index")
    for resolution, layout in _layouts(model, count, asked.resolution) if count else ():
        used = Sizes(resolution=resolution, images=count)
        if token is None and count == 1:  # the model joins the image and the text itself
            return PromptImages(layout(batch), used)
        if token is not None and (placeholders := _count_features(model, layout(1))):
            note(Note("image-tokens", f"Each sequence holds {placeholders:,} tokens that stand for its images."))
            return PromptImages(layout(batch), used, count, token, placeholders)
    if count and (asked.images or asked.resolution):
        raise OptionError(
            f"fxsize cannot make up such images for {type(model).__name__}. Leave out --images and --resolution, "
            "or give real inputs with --inputs-from."
        )
    reason = "fxsize cannot make up images for this model, so the" if count else "The"
    note(Note("text-only", f"{reason} inputs are text alone: the vision tower holds its weights but does not run."))
    return PromptImages({}, Sizes(images=0))


def _layouts(
    model: Any, count: int, asked: tuple[int, int] | None
) -> Iterator[tuple[tuple[int, int], Callable[[int], dict[str, Any]]]]:
    """Resolutions, each with what makes the image arguments of a batch."""
    configs, accepted = _vision(model.config), inspect.signature(model.forward).parameters
    channels, patch = _channels(model.config), _pair(setting(configs, "patch_size") or 14)[0]
    if "image_grid_thw" in accepted:  # one row for each patch
        unit = patch * (setting(configs, "spatial_merge_size") or 1)
        height, width = (max(side // unit, 1) * unit for side in asked or (patch * _PATCHES_PER_SIDE,) * 2)
        grid = [1, height // patch, width // patch]
        row = channels * (setting(configs, "temporal_patch_size") or 1) * patch * patch
        yield (
            (height, width),
            lambda batch: {
                "pixel_values": Input((batch * count * grid[1] * grid[2], row)),
                "image_grid_thw": torch.tensor([grid] * (batch * count)),
            },
        )
        return
    size = asked or _pair(setting(configs, "image_size") or 224)

    def with_sizes(images: int, *shape: int) -> dict[str, Any]:
        sizes = {"image_sizes": torch.tensor([size] * images)} if "image_sizes" in accepted else {}
        return {"pixel_values": Input(shape), **sizes}

    if grids := setting([model.config], "image_grid_pinpoints"):  # tiles of the smallest grid, and a thumbnail
        tile = _pair(setting(configs, "image_size"))
        covering = [grid for grid in grids if grid[0] >= size[0] and grid[1] >= size[1]]
        area = min(grid[0] * grid[1] for grid in covering) if covering else max(grid[0] * grid[1] for grid in grids)
        tiles = 1 + area // (tile[0] * tile[1])
        yield size, lambda batch: with_sizes(batch * count, batch * count, tiles, channels, *tile)
    yield size, lambda batch: with_sizes(batch * count, batch * count, channels, *size)
    yield size, lambda batch: with_sizes(batch * count, batch, count, channels, *size)


def _count_features(model: Any, images: dict[str, Any]) -> int | None:
    """How many embeddings the vision tower makes of `images`. None where it refuses them."""
    owner = next((one for one in (model, model.base_model) if hasattr(one, "get_image_features")), None)
    if owner is None:
        return None

    def run() -> Any:
        pixels = torch.ones(images["pixel_values"].shape, dtype=model.dtype)
        with torch.no_grad():
            return owner.get_image_features(**{**images, "pixel_values": pixels})

    try:
        output = build_weightless(run)
    except Exception:  # any failure means that the layout is not this model's
        return None
    features = getattr(output, "pooler_output", output)
    parts = features if isinstance(features, (list, tuple)) else [features]
    if not all(isinstance(part, torch.Tensor) for part in parts):
        return None
    return sum(part.numel() // part.shape[-1] for part in parts)
