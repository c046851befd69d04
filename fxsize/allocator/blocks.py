"""Blocks, and the pools that keep the free ones in best-fit order."""

from bisect import bisect_left, insort
from typing import Final

# A block's states. GONE is a block that was merged away or given back to the driver.
USED: Final = "used"
FREE: Final = "free"
UNMAPPED: Final = "unmapped"
GONE: Final = "gone"


class Block:
    """A run of bytes, linked to its neighbours in the same segment."""

    __slots__ = ("address", "next", "pool", "prev", "size", "state")

    def __init__(self, pool: "Pool", address: int, size: int, state: str) -> None:
        self.pool = pool
        self.address = address
        self.size = size
        self.state = state
        self.prev: Block | None = None
        self.next: Block | None = None

    def cut(self, size: int, state: str) -> "Block":
        """Split off the first `size` bytes as a new block; this one keeps the rest."""
        head = Block(self.pool, self.address, size, state)
        head.prev, head.next = self.prev, self
        if self.prev is not None:
            self.prev.next = head
        self.prev = head
        self.address += size
        self.size -= size
        return head

    def absorb(self, neighbour: "Block") -> None:
        if neighbour is self.prev:
            self.address = neighbour.address
            self.prev = neighbour.prev
            if self.prev is not None:
                self.prev.next = self
        else:
            self.next = neighbour.next
            if self.next is not None:
                self.next.prev = self
        self.size += neighbour.size
        neighbour.state = GONE
        neighbour.prev = neighbour.next = None


class Pool:
    """The small or the large blocks of one stream."""

    def __init__(self, stream: int, small: bool) -> None:
        self.stream = stream
        self.small = small
        self.free: list[tuple[int, int, Block]] = []  # (size, address, block), sorted
        self.gaps: list[tuple[int, Block]] = []  # (address, block) of the unmapped blocks, sorted
        self.page_origins: list[int] = []  # where each expandable segment starts
        # Only what was freed since the last release can be released by the next. A job beyond the card's
        # size releases at nearly every request, and a walk through `free` each time would be quadratic.
        self.freed_lately: set[Block] = set()

    def add(self, block: Block) -> None:
        insort(self.free, (block.size, block.address, block))

    def remove(self, block: Block) -> None:
        del self.free[bisect_left(self.free, (block.size, block.address))]

    def give_back(self, block: Block) -> None:
        """Make `block` free, merged with its free neighbours."""
        free = self.free  # `remove` and `add` are written out, as this runs for half of all events
        for neighbour in (block.prev, block.next):
            if neighbour is not None and neighbour.state is FREE:
                del free[bisect_left(free, (neighbour.size, neighbour.address))]
                self.freed_lately.discard(neighbour)
                block.absorb(neighbour)
        block.state = FREE
        insort(free, (block.size, block.address, block))
        self.freed_lately.add(block)

    def add_gap(self, block: Block) -> None:
        """Make `block` unmapped, merged with its unmapped neighbours."""
        for neighbour in (block.prev, block.next):
            if neighbour is not None and neighbour.state is UNMAPPED:
                self.remove_gap(neighbour)
                block.absorb(neighbour)
        block.state = UNMAPPED
        insort(self.gaps, (block.address, block))

    def remove_gap(self, block: Block) -> None:
        del self.gaps[bisect_left(self.gaps, (block.address,))]
