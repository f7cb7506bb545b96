"""vLLM's KV caches, as the `PagedKV` views that our kernels read."""

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import Attention

from eaacd_kernels import PagedKV
from eaacd_vllm.engine.stock import Runner
from eaacd_vllm.errors import UserError

NO_WINDOW = 2**30


class Caches:
    """Valid for the batch that the runner last prepared; keep none across steps."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._tables: dict[str, Tensor] = {}

    def of(self, layer: Attention) -> PagedKV:
        keys, values = _split(self._storage(layer))
        window = layer.sliding_window or NO_WINDOW
        sinks = getattr(layer.impl, "sinks", None)
        return PagedKV(keys, values, self._table(layer), layer.impl.scale, window, sinks)

    def forget_tables(self) -> None:
        self._tables.clear()

    def _storage(self, layer: Attention) -> Tensor:
        return layer.kv_cache

    def _table(self, layer: Attention) -> Tensor:
        """Rows are the batch's requests. Always the same memory, which CUDA graphs need."""
        if not self._tables:
            tables = self.runner.block_tables.input_block_tables
            for table, groups in zip(tables, self.runner.attn_groups, strict=True):
                for group in groups:
                    mapped = group.map_to_kernel_block_table(table)
                    self._tables |= dict.fromkeys(group.layer_names, mapped)
        return self._tables[layer.layer_name]


class BlankCaches(Caches):
    """One page of zeros at every position, for rehearsals before the real caches exist."""

    def _storage(self, layer: Attention) -> Tensor:
        page = self.runner.vllm_config.cache_config.block_size
        shape = (1, layer.num_kv_heads, page, 2 * layer.head_size)
        return torch.zeros(shape, dtype=self.runner.dtype, device=self.runner.device)

    def _table(self, layer: Attention) -> Tensor:
        blocks = self.runner.max_model_len // self.runner.vllm_config.cache_config.block_size + 1
        return torch.zeros((1, blocks), dtype=torch.int32, device=self.runner.device)


def _split(storage: Tensor) -> tuple[Tensor, ...]:
    """[blocks, G, block size, 2·S] -> keys and values. On the CPU a page's keys come first."""
    if storage.device.type == "cpu":
        return storage.unflatten(3, (2, -1)).flatten(2, 3).chunk(2, 2)
    return storage.chunk(2, 3)


def check_attention(layer: Attention) -> None:
    """Refuse what our kernels do not compute."""
    if layer.kv_cache_dtype != "auto":
        raise UserError("--decoding does not support a quantised KV cache; use another checkpoint.")
    alibi, cap = (getattr(layer.impl, name, None) for name in ("alibi_slopes", "logits_soft_cap"))
    if cap or alibi is not None:
        raise UserError("--decoding does not support ALiBi or soft caps; use another model.")
    if layer.attn_backend.forward_includes_kv_cache_update:
        raise _wrong_backend(layer)


def check_layout(layer: Attention) -> None:
    """Write through vLLM's kernel and read back through our view, in the block that it reserves."""
    shape = (2, 1, layer.num_kv_heads, layer.head_size)
    key, value = torch.linspace(-1, 1, torch.Size(shape).numel()).view(shape).to(layer.kv_cache)
    slot = torch.ones(1, dtype=torch.int64, device=key.device)
    layer.impl.do_kv_cache_update(layer, key, value, layer.kv_cache, slot)
    keys, values = (cache[0, :, 1] for cache in _split(layer.kv_cache))
    readable = torch.equal(keys, key[0]) and torch.equal(values, value[0]) and keys.stride(-1) == 1
    layer.kv_cache[0].zero_()
    if not readable:
        raise _wrong_backend(layer)


def _wrong_backend(layer: Attention) -> UserError:
    return UserError(
        f"--decoding cannot read the KV cache of {layer.attn_backend.get_name()}; "
        "pass --attention-backend FLASH_ATTN or TRITON_ATTN."
    )
