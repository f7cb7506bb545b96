"""The GPUs that are rehearsed."""

from typing import NamedTuple


class Card(NamedTuple):
    name: str
    sm: int
    memory_gib: int
    multiprocessors: int
    shared_kib: int  # the most that one block may ask for
    nvlink: bool


CARDS = {
    "A100": Card("NVIDIA A100-SXM4-80GB", 80, 80, 108, 163, True),
    "L4": Card("NVIDIA L4", 89, 22, 58, 99, False),
    "H100": Card("NVIDIA H100 80GB HBM3", 90, 79, 132, 227, True),
    "B200": Card("NVIDIA B200", 100, 178, 148, 227, True),
    "RTX5090": Card("NVIDIA GeForce RTX 5090", 120, 31, 170, 99, False),
}
