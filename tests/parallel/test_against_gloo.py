import pytest

from benchmarks.parallel_accuracy import CASES, measure_ranks, predict

pytestmark = pytest.mark.zoo

NAMES = [
    *(f"{model}-{parallel}" for model in ("resnet", "llama") for parallel in ("ddp", "zero1", "fsdp")),
    *("llama-ddp-micro-batches", "llama-fsdp-mixed", "tied-fsdp-clipped"),
]


@pytest.fixture(scope="module")
def real_peaks():
    return measure_ranks(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_budget_is_within_three_percent_of_the_fuller_real_rank(name, real_peaks):
    allocator_peak, _ = real_peaks[name]
    assert predict(CASES[name]).peak_bytes == pytest.approx(allocator_peak, rel=0.03)
