"""The cards that fxsize knows by name. docs/cards.md explains the figures."""

from typing import NamedTuple

from fxsize.units import MIB

PROPERTIES = "torch.cuda.get_device_properties() in users' public logs"
ULTRALYTICS = "total_memory in users' public Ultralytics logs"
LOGS = "total_memory in users' public device-property and Ultralytics logs"
XMEM = "the measurements published with xMem"


class Row(NamedTuple):
    name: str
    sold_as_gb: int
    memory_bytes: int  # total_memory; it varies with the driver, and this is the low end on default settings
    capability: tuple[int, int]
    multiprocessors: int
    source: str  # of memory_bytes
    spellings: tuple[str, ...] = ()  # one that several cards share is ambiguous


# fmt: off
ROWS = (
    # Data centre
    Row("t4",           16,  14930 * MIB,  (7, 5),  40,  LOGS),
    Row("v100-16gb",    16,  16130 * MIB,  (7, 0),  80,  LOGS, ("v100", "v100-sxm2", "v100-pcie")),
    Row("v100-32gb",    32,  32494 * MIB,  (7, 0),  80,  LOGS, ("v100", "v100-sxm2", "v100-sxm3", "v100-pcie")),
    Row("v100s",        32,  32501 * MIB,  (7, 0),  80,  ULTRALYTICS, ("v100s-pcie",)),
    Row("a10",          24,  22513 * MIB,  (8, 6),  72,  ULTRALYTICS),
    Row("a10g",         24,  22587 * MIB,  (8, 6),  80,  LOGS),
    Row("a40",          48,  45416 * MIB,  (8, 6),  84,  PROPERTIES),
    Row("a100-40gb",    40,  40326 * MIB,  (8, 0),  108, LOGS, ("a100", "a100-sxm", "a100-sxm4", "a100-pcie")),
    Row("a100-80gb",    80,  81038 * MIB,  (8, 0),  108, LOGS, ("a100", "a100-sxm", "a100-sxm4", "a100-pcie")),
    Row("l4",           24,  22563 * MIB,  (8, 9),  58,  LOGS),
    Row("l40s",         48,  45589 * MIB,  (8, 9),  142, LOGS),
    Row("h100-80gb",    80,  81079 * MIB,  (9, 0),  132, LOGS, ("h100", "h100-hbm3", "h100-sxm", "h100-sxm5")),
    Row("h100-pcie",    80,  81008 * MIB,  (9, 0),  114, PROPERTIES),
    Row("h100-nvl",     94,  95320 * MIB,  (9, 0),  132, ULTRALYTICS),
    Row("h200",         141, 143156 * MIB, (9, 0),  132, LOGS, ("h200-sxm",)),
    Row("b200",         180, 182631 * MIB, (10, 0), 148, LOGS, ("b200-sxm",)),
    # Workstation
    Row("rtx-a4000",    16,  16117 * MIB,  (8, 6),  48,  ULTRALYTICS),
    Row("rtx-a5000",    24,  24112 * MIB,  (8, 6),  64,  ULTRALYTICS),
    Row("rtx-a6000",    48,  48676 * MIB,  (8, 6),  84,  PROPERTIES),
    Row("rtx-6000-ada", 48,  48622 * MIB,  (8, 9),  142, PROPERTIES),
    # Desktop
    Row("rtx-2080-ti",  11,  10825 * MIB,  (7, 5),  68,  ULTRALYTICS),
    Row("rtx-3060",     12,  12_622_168_064, (8, 6), 28, XMEM),
    Row("rtx-3070",     8,   7753 * MIB,   (8, 6),  46,  ULTRALYTICS),
    Row("rtx-3080",     10,  10002 * MIB,  (8, 6),  68,  ULTRALYTICS),
    Row("rtx-3090",     24,  24259 * MIB,  (8, 6),  82,  LOGS),
    Row("rtx-4060",     8,   8_318_222_336, (8, 9), 24,  XMEM),
    Row("rtx-4070",     12,  11994 * MIB,  (8, 9),  46,  ULTRALYTICS),
    Row("rtx-4090",     24,  24111 * MIB,  (8, 9),  128, LOGS),
    Row("rtx-5080",     16,  15840 * MIB,  (12, 0), 84,  ULTRALYTICS),
    Row("rtx-5090",     32,  32102 * MIB,  (12, 0), 170, LOGS),
)
# fmt: on
