"""Points vLLM's LoRA layers at the rows of our own passes.

vLLM keeps one table that gives each token of the main pass its adapter. Our passes have other rows,
so each runs for one adapter, with a table of its own.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from vllm.lora.request import LoRARequest

from eaacd_vllm.upstream.patching import patch

BASE = 0  # vLLM's number for no adapter
_RANDOM_SPREAD = 0.5  # of each of a random adapter's two factors, against that of a usual weight


class Adapters:
    """Does nothing on a server without `--enable-lora`."""

    def __init__(self, runner: Any, linear_head: bool) -> None:
        self._runner, self.enabled = runner, runner.vllm_config.lora_config is not None
        self._main: tuple[Any, Any] = (), ()
        self._current: int | None = None  # None while the main pass's table is set
        # A table without an adapter suits any rows, as vLLM then runs no LoRA kernel. But the
        # CPU's code for an adapted head does run, and needs a table as long as its rows.
        self._may_share = linear_head or runner.device.type == "cuda"
        self._main_suits_base = False
        if self.enabled:
            self._set = runner._set_active_loras
            patch(self.note_main_adapters, on=runner)

    def note_main_adapters(self, activate: Any, logits: Any, tokens: Any, *args: Any) -> None:
        self._main, self._current = (logits, tokens), None
        self._main_suits_base = self._may_share and args == (set(),)  # no adapter is asked for
        activate(logits, tokens, *args)

    def of_slot(self, slot: int) -> int:
        return int(self._runner.lora_state.lora_ids[slot]) if self.enabled else BASE

    def use(self, adapter: int, rows: int) -> None:
        """Changing the table waits for the device, so call this outside any graph."""
        if adapter == BASE and self._current is None and self._main_suits_base:
            return
        if self.enabled:
            self._current = adapter
            self._set((adapter,) * rows, (adapter,) * rows, set())

    def resize(self, rows: int) -> None:
        """The base model's rows, the only ones in graphs, never read the table."""
        if self._current:
            self.use(self._current, rows)

    def restore(self) -> None:
        if self._current is not None:
            self._current = None
            self._set(*self._main, set())

    @contextmanager
    def random_adapter(self) -> Iterator[LoRARequest | None]:
        """For the self-check. vLLM's own dummy adapters are all zeros, which prove nothing."""
        if not self.enabled:
            yield None
            return
        runner, request = self._runner, LoRARequest("warmup_1", 1, "/not/a/real/path")
        layers = [m for m in runner.get_model().modules() if hasattr(m, "lora_a_stacked")]
        stacks = (stack for m in layers for stack in (m.lora_a_stacked, m.lora_b_stacked))
        weights = [
            x for stack in stacks if isinstance(stack, tuple) for x in stack
        ]  # linear layers
        noise = torch.Generator().manual_seed(0)  # the same on every rank
        with runner.maybe_setup_dummy_loras(runner.vllm_config.lora_config):
            runner._set_active_loras((1,), (1,), {request})
            for weight in weights:
                rows, columns = weight.shape[-2:]
                values = torch.randn(rows, columns, generator=noise) * _RANDOM_SPREAD / columns**0.5
                weight.copy_(values.to(weight.device))
            yield request
            for weight in weights:
                weight.zero_()
