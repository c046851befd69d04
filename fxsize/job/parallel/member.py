"""A rank in a process group that exists in one simulation alone."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from fxsize.internals.ops import Operator
from fxsize.internals.process_group import fake_process_group, finished_collective
from fxsize.job.parallel.rank import Rank
from fxsize.prepare.tensors import tensor_bytes
from fxsize.record.recipes import leaves
from fxsize.record.simulation import Simulation

# Their first argument is both what is sent and what is received. It keeps this rank's values.
_IN_PLACE = ("allreduce", "broadcast", "reduce_", "send", "barrier")


class Member(Rank):
    def __init__(self, simulation: Simulation, rank: int, world_size: int) -> None:
        super().__init__()
        self.simulation, self.rank, self.world_size = simulation, rank, world_size
        self.note = simulation.device.note
        self.trains = simulation.subject.mode == "train"

    def __enter__(self) -> Any:
        with self.simulation.unobserved():
            self.group = self.enter_context(fake_process_group(self.rank, self.world_size))
        self.simulation.take_over("c10d", self._collective)
        if self.world_size == 1:
            self.note("one-rank", "world_size is 1, so nothing is divided among ranks. Pass the number of GPUs.")
        else:
            self.note(
                "per-rank",
                f"The figures are for one of {self.world_size:,} ranks, the fullest. The inputs are that rank's batch, "
                "and every rank is taken to have inputs of these shapes.",
            )
        return self

    def _collective(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        ledger = self.simulation.ledger
        if op.name.startswith("reduce_scatter") or not op.name.startswith(_IN_PLACE):
            for storage in ledger.storages_of(leaves(args[0])):
                storage.value = None
        if self.simulation.device.target.type == "cpu":
            module = self.simulation.position.module()
            ledger.free(ledger.allocate(_gloo_scratch(op, args), "workspaces", module, op.name.strip("_")))
        return finished_collective(op, args)

    @contextlib.contextmanager
    def labelling(self, category: str, module: str = "") -> Iterator[None]:
        """What is allocated inside gets this category and module."""
        allocations = self.simulation.ledger.allocations
        first = len(allocations)
        yield
        for allocation in allocations[first:]:
            allocation.module = module
            if allocation.category != "workspaces":
                allocation.category = category

    def ranks_in_words(self) -> str:
        return f"{self.world_size:,} rank{'' if self.world_size == 1 else 's'}"


def _gloo_scratch(op: Operator, args: Sequence[Any]) -> int:
    return 0
