"""Results built by hand, so that rendering is tested without torch."""

import dataclasses
import math

from fxsize.results.analysis import Analysis, DType, Edge, GraphInput, ModuleInfo, Op, TensorInfo
from fxsize.results.base import Deferred, Note
from fxsize.results.budget import CATEGORIES, Budget, Holding, Measurement, TimelinePoint
from fxsize.units import GIB, MIB

AWKWARD_NAMES = [
    'say "hi"',
    "it's",
    "<b>bold</b>",
    "<script>alert(1)</script>",
    "two\nlines",
    "卷积层",
    "=SUM(A1)",
    "back\\slash\\N\\",
    "a&amp;b #35; &",
    "`tick` *star* _under_ $$x$$",
    "end",
    "direction LR",
    "%%{init: {}}%% fa:fa-car",
    "a|b]) --> {c}",
    "\x1b[31mred\x00\r",
]


def tensor(*shape, dtype="float32"):
    return TensorInfo(shape, DType(dtype), math.prod(shape) * {"float32": 4, "float16": 2, "int64": 8}[dtype])


class Graph:
    """Add ops in order, then call `analysis`."""

    def __init__(self, **inputs):
        self.inputs = [GraphInput(name, info) for name, info in inputs.items()]
        self.tensors = {name: (info,) for name, info in inputs.items()}
        self.modules = {"": ModuleInfo("", None, "Net", 0, 0)}
        self.ops = []

    def op(self, name, module, target, sources, *outputs, **fields):
        """A target that starts with a capital is a call of `module`."""
        call = "module" if target[0].isupper() else "function"
        path = module
        while path not in self.modules:
            parent = path.rpartition(".")[0]
            self.modules[path] = ModuleInfo(
                path, parent, target if call == "module" and path == module else "Block", 0, 0
            )
            path = parent
        size = sum(output.bytes for output in outputs)
        defaults = dict(allocated_bytes=size, live_bytes=2 * size, live_at_peak=False, params=0)  # noqa: C408
        fields = {**defaults, "trainable_params": fields.get("params", 0), **fields}
        self.ops.append(Op(name, module, target, call, self._edges(sources), outputs, size, **fields))
        self.tensors[name] = outputs
        return name

    def _edges(self, sources):
        return tuple(Edge(source, info) for source in sources for info in self.tensors[source])

    def analysis(self, *outputs, name="Net"):
        peak = max(self.ops, key=lambda op: op.live_bytes, default=None)
        params = sum(op.params for op in self.ops)
        return Analysis(
            model_name=name,
            mode="train",
            tracer="symbolic",
            ops=tuple(self.ops),
            inputs=tuple(self.inputs),
            outputs=self._edges(outputs),
            modules=tuple(self.modules.values()),
            total_params=params,
            trainable_params=sum(op.trainable_params for op in self.ops),
            param_bytes=4 * params,
            buffer_bytes=0,
            other_weight_bytes=0,
            input_bytes=sum(item.tensor.bytes for item in self.inputs),
            peak_activation_bytes=peak.live_bytes if peak else 0,
            peak_op=peak.name if peak else None,
            saved_for_backward_bytes=sum(op.allocated_bytes for op in self.ops),
            total_flops=sum(op.flops or 0 for op in self.ops),
            notes=(Note("an-assumption", "Something was assumed.", "model.py:7"),),
        )


def residual_net():
    """A stem, one residual block whose ReLU is called twice, and a frozen head."""
    graph = Graph(x=tensor(2, 3, 8, 8))
    wide = tensor(2, 16, 8, 8)
    graph.op("stem", "stem", "Conv2d", ["x"], wide, params=400, flops=1000, kernel_size=(3, 3), live_at_peak=True)
    graph.op("block_up", "block.up", "Conv2d", ["stem"], tensor(2, 64, 8, 8), params=300, flops=5000, live_at_peak=True)
    graph.op("block_relu", "block.relu", "ReLU", ["block_up"], tensor(2, 64, 8, 8), allocated_bytes=0)
    graph.op("block_down", "block.down", "Conv2d", ["block_relu"], wide, params=200, trainable_params=0, flops=4000)
    graph.op("iadd", "block", "iadd", ["block_down", "stem"], wide, allocated_bytes=0, location="model.py:12")
    graph.op("block_relu_1", "block.relu", "ReLU", ["iadd"], wide, allocated_bytes=0)
    graph.op("mean", "", "mean", ["block_relu_1"], tensor(2, 16))
    graph.op("head", "head", "Linear", ["mean"], tensor(2, 10), params=100, trainable_params=0, flops=640)
    return graph.analysis("head")


def transformer(layers):
    """Blocks under model.layers, each of which reads the mask."""
    graph = Graph(ids=tensor(1, 16, dtype="int64"), mask=tensor(16, 16))
    hidden = tensor(1, 16, 64)
    last = graph.op("embed", "model.embed", "Embedding", ["ids"], hidden, params=6400)
    for index in range(layers):
        path = f"model.layers.{index}"
        qkv = graph.op(f"qkv_{index}", f"{path}.attn.qkv", "Linear", [last], tensor(1, 16, 192), params=12288)
        mixed = graph.op(f"attention_{index}", f"{path}.attn", "attention", [qkv, "mask"], hidden)
        added = graph.op(f"add_{index}", path, "add", [mixed, last], hidden, live_at_peak=index == layers // 2)
        last = graph.op(f"mlp_{index}", f"{path}.mlp", "Linear", [added], hidden, params=4096)
    return graph.analysis(graph.op("head", "head", "Linear", [last], tensor(1, 16, 100), params=6400))


def chain(length):
    graph = Graph(x=tensor(4, 8))
    last = "x"
    for index in range(length):
        last = graph.op(f"_{index}", str(index), "Linear", [last], tensor(4, 8), params=72)
    return graph.analysis(last)


def awkward_net():
    """Each awkward name is a module that holds a leaf of the same name."""
    graph = Graph(x=tensor(4, 8))
    last = "x"
    for index, name in enumerate(AWKWARD_NAMES):
        last = graph.op(f"op_{index}", f"{name}.{name}", "Linear", [last], tensor(4, 8), params=72)
    return graph.analysis(last, name='Net "<&>"\n网')


def budget(held=None, **fields):
    """A job of 10 GiB that fits a card of 16."""
    held = held or [
        Holding("model.layers.0.mlp", "mm", "activations", 2, 2 * GIB),
        Holding("model.layers.0.attn", "mm", "parameters", 1, GIB // 4),
        Holding("model.layers.1.mlp", "mm", "activations", 1, 7 * GIB // 4),
        Holding("head", "zeros_like", "optimizer_state", 2, 5 * GIB),
        Holding("", "input", "inputs", 1, GIB),
    ]

    def summed(key, keys=()):
        sizes = dict.fromkeys(keys, 0)
        for holding in held:
            sizes[getattr(holding, key)] = sizes.get(getattr(holding, key), 0) + holding.bytes
        return sizes

    breakdown = summed("category", CATEGORIES)
    peak = sum(breakdown.values())
    timeline = (
        TimelinePoint(0, "setup", "", "to", GIB, GIB, {**dict.fromkeys(CATEGORIES, 0), "inputs": GIB}),
        TimelinePoint(2, "backward", held[0].module, "mm", peak, peak + GIB, breakdown),
    )
    result = Budget(
        model_name="Net",
        device="t4",
        mode="train",
        settings={"optimizer": "AdamW", "micro_batches": "2"},
        peak_bytes=peak,
        reserved_bytes=peak + GIB,
        context_bytes=512 * MIB,
        total_bytes=peak + GIB + 512 * MIB,
        capacity_bytes=16 * GIB,
        fits=True,
        headroom_bytes=15 * GIB - peak - 512 * MIB,
        tight=False,
        out_of_memory_at=None,
        peak_step=2,
        peak_phase="backward",
        peak_module=held[0].module,
        peak_op="mm",
        breakdown=breakdown,
        by_module=summed("module"),
        by_op=summed("op"),
        held=tuple(held),
        total_params=1000,
        trainable_params=10,
        weights_file_bytes=3 * MIB,
        checkpoint_file_bytes=9 * MIB,
        notes=(Note("an-assumption", "Something was assumed."),),
        _timeline=Deferred.of(timeline),
        _analysis=Deferred(residual_net),
    )
    return dataclasses.replace(result, **fields)


def awkward_budget():
    held = [Holding(name, name, "activations", 1, MIB) for name in AWKWARD_NAMES]
    return budget(held, model_name='Net "<&>"\n网', device="my #1; card")


def measurement():
    return Measurement("Net", "cuda:0", "train", {"optimizer": "SGD"}, 3 * MIB, 20 * MIB, "2.14.1", ())
