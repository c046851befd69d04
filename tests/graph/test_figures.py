"""The figures of an analysis, on models small enough to work out on paper."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxsize
from benchmarks.cases.mnist import Mnist
from tests.graph.real_runs import Forward, notes, saved_bytes, targets

IMAGE = (1, 1, 28, 28)
needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]
REAL_DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
both_tracers = pytest.mark.parametrize("tracer", ["symbolic", "concrete"])


@pytest.fixture(scope="module")
def resnet50():
    return pytest.importorskip("torchvision").models.resnet50()


@both_tracers
def test_mnist(tracer):
    analysis = fxsize.analyze(Mnist(), IMAGE, tracer=tracer)
    assert analysis.tracer == tracer
    assert targets(analysis) == [
        *("Conv2d", "max_pool2d", "relu", "Conv2d", "Dropout2d", "max_pool2d", "relu", "view"),
        *("Linear", "relu", "dropout", "Linear", "log_softmax"),
    ]
    assert sum(op.call == "module" for op in analysis.ops) == 5
    assert analysis.total_params == analysis.trainable_params == sum(op.params for op in analysis.ops) == 21_840
    assert (analysis.param_bytes, analysis.buffer_bytes, analysis.input_bytes) == (87_360, 0, 3_136)
    assert analysis.peak_activation_bytes == 28_800  # 4 * (10*24*24 + 10*12*12)
    assert analysis.peak_op == "max_pool2d"
    assert [op.name for op in analysis.ops if op.live_at_peak] == ["conv1", "max_pool2d"]
    assert [op.kernel_size for op in analysis.ops[:3]] == [(5, 5), (2, 2), None]
    assert analysis.ops[0].location.endswith("mnist.py:17")
    assert [(given.name, given.tensor.shape) for given in analysis.inputs] == [("x", IMAGE)]
    assert [edge.source for edge in analysis.outputs] == ["log_softmax"]


def test_mnist_in_half_precision():
    assert fxsize.analyze(Mnist().half(), IMAGE).peak_activation_bytes == 14_400
    analysis = fxsize.analyze(Mnist(), IMAGE, precision="fp16")
    assert analysis.peak_activation_bytes == 14_400
    assert all(op.dtype == torch.float16 for op in analysis.ops)


def test_mixed_precision_follows_cuda_autocast():
    analysis = fxsize.analyze(Mnist(), IMAGE, precision="bf16-mixed")
    assert (analysis.ops[0].dtype, analysis.ops[-1].dtype) == ("bfloat16", "float32")
    assert analysis.param_bytes == 87_360
    assert "the precision is mixed" in notes(analysis)["kernels-of-card"].message


def test_a_model_that_moves_tensors_to_cuda_gets_a_card():
    model = Forward(lambda self, x: self.layer(x.cuda()) + torch.ones(4, device="cuda"), layer=nn.Linear(4, 4))
    analysis = fxsize.analyze(model, (2, 4))
    assert analysis.ops[-1].shape == (2, 4)
    assert "asks for CUDA" in notes(analysis)["kernels-of-card"].message
    assert analysis.graph_module(torch.empty(2, 4, device="meta")).shape == (2, 4)


@pytest.mark.parametrize("device", REAL_DEVICES)
def test_real_tensors_give_the_same_rows_on_mnist(device):
    assert fxsize.analyze(Mnist(), IMAGE, run_on=device).ops == fxsize.analyze(Mnist(), IMAGE).ops


@pytest.mark.parametrize("device", REAL_DEVICES)
def test_real_tensors_give_the_same_rows_on_resnet50(resnet50, device):
    real, meta = (fxsize.analyze(resnet50, (2, 3, 64, 64), run_on=where) for where in (device, "meta"))
    assert real.tracer == meta.tracer == "symbolic"
    assert real.ops == meta.ops
    assert all(parameter.is_meta for parameter in real.graph_module.parameters())


def test_resnet50(resnet50):
    analysis = fxsize.analyze(resnet50, (1, 3, 224, 224))
    additions = [op for op in analysis.ops if op.target == "iadd"]
    assert len(additions) == 16
    assert all(op.allocated_bytes == 0 < op.output_bytes and len(op.inputs) == 2 for op in additions)
    assert additions[0].module == "layer1.0"
    assert analysis.total_params == 25_557_032
    assert analysis.peak_activation_bytes == 3 * 256 * 56 * 56 * 4  # 9.6 MB
    assert analysis.saved_for_backward_bytes == saved_bytes(resnet50, torch.randn(1, 3, 224, 224))
    assert 84e6 < analysis.saved_for_backward_bytes < 87e6


@both_tracers
def test_a_view_keeps_its_whole_storage_alive(tracer):
    def forward(self, x):
        corner = x.repeat(100)[:1]  # 4,000 bytes
        return x.repeat(10).mul_(2) + corner

    analysis = fxsize.analyze(Forward(forward), (10,), tracer=tracer)
    assert [op.allocated_bytes for op in analysis.ops] == [4000, 0, 400, 0, 400]
    assert [op.live_bytes for op in analysis.ops] == [4000, 4000, 4400, 4400, 4800]


@both_tracers
def test_views_of_inputs_and_weights_are_not_activations(tracer):
    model = Forward(lambda self, x: (x.relu_().t(), self.weight.T), weight=nn.Parameter(torch.ones(3, 5)))
    analysis = fxsize.analyze(model, (2, 4), tracer=tracer)
    assert [(op.target, op.shape, op.params) for op in analysis.ops[1:]] == [("t", (4, 2), 0), ("T", (5, 3), 15)]
    assert analysis.peak_activation_bytes == 0


@both_tracers
def test_bytes_follow_each_dtype_and_several_outputs_share_a_row(tracer):
    def forward(self, x):
        values, indices = x.max(1)
        return {"mask": values > 0, "rest": [indices]}

    analysis = fxsize.analyze(Forward(forward), (6, 4), tracer=tracer)
    largest, mask = analysis.ops
    assert (largest.shape, largest.dtype, largest.output_bytes) == (None, None, 6 * 4 + 6 * 8)
    assert (mask.dtype, mask.output_bytes) == (torch.bool, 6)
    assert [edge.source for edge in analysis.outputs] == [mask.name, largest.name]


@both_tracers
def test_a_write_into_a_slice_is_an_in_place_op(tracer):
    def forward(self, x):
        y = x.new_zeros((4, 8))
        y[:2] = x * 2
        return y + 1

    analysis = fxsize.analyze(Forward(forward), (2, 8), tracer=tracer)
    assert [(op.target, op.allocated_bytes, op.live_bytes) for op in analysis.ops] == [
        ("new_zeros", 128, 128),
        ("mul", 64, 192),
        ("setitem", 0, 192),
        ("add", 128, 256),
    ]
    assert [edge.source for edge in analysis.ops[-1].inputs] == ["setitem"]


def test_an_out_argument_that_grows_is_counted():
    model = Forward(lambda self, x: torch.add(x, x, out=x.new_empty(0)))
    assert fxsize.analyze(model, (5,), mode="inference").peak_activation_bytes == 20


def test_parameters_count_once_at_their_first_use():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    second.bias.requires_grad_(False)
    analysis = fxsize.analyze(nn.Sequential(first, second, first), (1, 4))
    assert [(op.params, op.trainable_params) for op in analysis.ops] == [(20, 20), (4, 0), (0, 0)]
    assert [(one.path, one.parent, one.params) for one in analysis.modules] == [
        ("", None, 24),
        ("0", "", 20),
        ("1", "", 20),
    ]
    assert (analysis.total_params, analysis.trainable_params, analysis.param_bytes) == (24, 20, 96)


def test_weights_outside_parameters_and_buffers_are_reported_apart():
    model = Forward(
        lambda self, x: self.hidden[0](self.norm(x)) * self.gain,
        norm=nn.BatchNorm1d(4),
        hidden=[nn.Linear(4, 2)],
        gain=torch.ones(2),
    )
    analysis = fxsize.analyze(model, (3, 4))
    assert (analysis.total_params, analysis.buffer_bytes, analysis.other_weight_bytes) == (8, 40, 48)
    assert analysis.ops[1].module == "hidden.0"
    assert "48 B of weights" in notes(analysis)["other-weights"].message


def test_a_lazy_layer_that_never_runs_is_noted():
    model = Forward(lambda self, x: self.used(x), used=nn.LazyLinear(2), unused=nn.LazyLinear(2))
    analysis = fxsize.analyze(model, (3, 4))
    assert analysis.total_params == 10
    assert "2 lazy parameters" in notes(analysis)["lazy-never-called"].message
    assert nn.parameter.is_lazy(model.used.weight)


def test_inference_saves_nothing_and_runs_in_eval_mode():
    analysis = fxsize.analyze(Mnist(), IMAGE, mode="inference")
    assert analysis.saved_for_backward_bytes == 0
    assert analysis.ops[4].allocated_bytes == 0  # dropout
    assert fxsize.analyze(Mnist().eval(), IMAGE).saved_for_backward_bytes == saved_bytes(Mnist(), torch.ones(IMAGE))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoint_saves_only_its_input(use_reentrant):
    model = Forward(
        lambda self, x: checkpoint(self.block, self.first(x), use_reentrant=use_reentrant),
        first=nn.Linear(4, 8),
        block=nn.Sequential(nn.Linear(8, 100), nn.Tanh(), nn.Linear(100, 8)),
    )
    analysis = fxsize.analyze(model, (2, 4))
    assert analysis.saved_for_backward_bytes == 2 * 4 * 4 + 2 * 8 * 4
    assert [op.module for op in analysis.ops if op.call == "module"] == ["first", "block.0", "block.1", "block.2"]


def test_what_a_dropped_branch_saved_is_not_counted():
    def forward(self, x):
        self.layer(x).repeat(1, 100).tanh()
        return self.layer(x)

    assert fxsize.analyze(Forward(forward, layer=nn.Linear(4, 4)), (2, 4)).saved_for_backward_bytes == 32


def test_a_tensor_kept_on_a_custom_context_is_saved():
    class Gate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mask = x > 0
            return x.clone()

    model = Forward(lambda self, x: Gate.apply(x + self.bias), bias=nn.Parameter(torch.ones(4)))
    assert fxsize.analyze(model, (5, 4)).saved_for_backward_bytes == 20


def test_flops_and_the_kinds_of_op_without_a_formula():
    analysis = fxsize.analyze(Mnist(), IMAGE)
    assert [op.flops for op in analysis.ops if op.flops is not None] == [
        2 * 25 * 10 * 24 * 24,
        2 * 250 * 20 * 8 * 8,
        2 * 320 * 50,
        2 * 50 * 10,
    ]
    assert analysis.total_flops == 961_000
    assert notes(analysis)["no-flop-formula"].message.endswith("dropout, Dropout2d, log_softmax, max_pool2d, relu.")


@pytest.mark.parametrize("options", [{}, {"run_on": "cpu"}, {"precision": "fp16-mixed"}])
def test_attention_has_flops_whichever_kernel_runs(options):
    model = Forward(lambda self, q, kv: F.scaled_dot_product_attention(q, kv, kv, enable_gqa=True))
    analysis = fxsize.analyze(model, [(2, 4, 16, 8), (2, 2, 32, 8)], **options)
    assert analysis.total_flops == 2 * 2 * (2 * 4 * 16 * 32 * 8)


@pytest.mark.parametrize("options", [{}, {"run_on": "cpu"}, {"mode": "inference"}, {"precision": "fp16-mixed"}])
@pytest.mark.parametrize("kind, gates", [(nn.LSTM, 4), (nn.GRU, 3)])
def test_recurrent_layers_have_flops_whichever_kernel_runs(options, kind, gates):
    analysis = fxsize.analyze(kind(8, 16, bidirectional=True), (5, 3, 8), **options)
    assert analysis.total_flops == 2 * 2 * 15 * gates * 16 * (8 + 16)


def test_a_budget_carries_the_analysis_for_its_device():
    budget = fxsize.budget(Mnist(), IMAGE, device="t4")
    assert budget.analysis.peak_activation_bytes == 28_800
    assert "t4" in notes(budget.analysis)["kernels-of-card"].message

    def step(model, optimizer, images, labels):
        F.nll_loss(model(images), labels).backward()

    budget = fxsize.budget(Mnist(), (torch.ones(IMAGE), torch.zeros(1, dtype=torch.long)), step=step, device="cpu")
    assert budget.analysis.ops == fxsize.analyze(Mnist(), IMAGE).ops


class LazyScale(nn.modules.lazy.LazyModuleMixin, nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.UninitializedParameter()

    def initialize_parameters(self, x):
        self.scale.materialize((1000, x.size(-1)))
        nn.init.ones_(self.scale)

    def forward(self, x):
        return x * self.scale[0]


def build_on_first_call(self, x):
    if not hasattr(self, "layer"):
        self.layer = nn.Linear(x.size(-1), 1000, bias=False)
    return x * self.layer.weight[0]


@pytest.mark.parametrize("model", [LazyScale(), Forward(build_on_first_call)], ids=["lazy", "built"])
def test_parameters_made_in_the_first_call_are_not_activations(model):
    analysis = fxsize.analyze(model, (2, 4))
    assert analysis.total_params == sum(op.params for op in analysis.ops) == 4000
    assert (analysis.param_bytes, analysis.peak_activation_bytes) == (16_000, 32)


@pytest.mark.filterwarnings("ignore")
def test_products_without_a_formula_get_a_note_of_their_own():
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(8, 8), nn.ReLU()), {nn.Linear})
    analysis = fxsize.analyze(model, (2, 8))
    assert [(op.target, op.shape, op.flops) for op in analysis.ops] == [
        ("Linear", (2, 8), None),
        ("ReLU", (2, 8), None),
    ]
    assert "much of the work: Linear. " in notes(analysis)["flops-too-low"].message
    assert analysis.other_weight_bytes >= 64 + 32
    resize = Forward(lambda self, x: F.interpolate(x, scale_factor=2, mode="linear"))
    assert "flops-too-low" not in notes(fxsize.analyze(resize, (1, 2, 8)))
