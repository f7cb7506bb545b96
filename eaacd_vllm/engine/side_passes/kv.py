"""vLLM's KV caches, as the `PagedKV` views that our kernels read."""

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import MLAAttention

from eaacd_kernels import PagedKV, fp8
from eaacd_vllm.engine.stock import Runner
from eaacd_vllm.engine.taps import AttentionLayer
from eaacd_vllm.errors import UserError

NO_WINDOW = 2**30


class Caches:
    """Valid for the batch that the runner last prepared; keep none across steps."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._tables: dict[str, Tensor] = {}

    def of(self, layer: AttentionLayer) -> PagedKV:
        return _view(layer, self._storage(layer), self._table(layer))

    def forget_tables(self) -> None:
        self._tables.clear()

    def _storage(self, layer: AttentionLayer) -> Tensor:
        return layer.kv_cache

    def _table(self, layer: AttentionLayer) -> Tensor:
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

    def _storage(self, layer: AttentionLayer) -> Tensor:
        page = self.runner.vllm_config.cache_config.block_size
        shape = [1, layer.num_kv_heads, page, 2 * layer.head_size]
        if isinstance(layer, MLAAttention):
            shape = [1, page, layer.head_size]
        dtype = torch.uint8 if layer.kv_cache_dtype in fp8.DTYPES else self.runner.dtype
        return torch.zeros(shape, dtype=dtype, device=self.runner.device)

    def _table(self, layer: AttentionLayer) -> Tensor:
        blocks = self.runner.max_model_len // self.runner.vllm_config.cache_config.block_size + 1
        return torch.zeros((1, blocks), dtype=torch.int32, device=self.runner.device)


def _view(layer: AttentionLayer, storage: Tensor, table: Tensor) -> PagedKV:
    scales = 1.0, 1.0
    if layer.kv_cache_dtype in fp8.DTYPES:
        storage = storage.view(fp8.DTYPES[layer.kv_cache_dtype])  # vLLM keeps bytes
        scales = layer._k_scale_float, layer._v_scale_float
    if isinstance(layer, MLAAttention):  # [blocks, block size, latent and rotary key]
        keys, values = storage[:, None], storage[:, None, :, : layer.kv_lora_rank]
        scales = scales[0], scales[0]
    else:
        keys, values = _split(storage)
    window, sinks = layer.sliding_window or NO_WINDOW, getattr(layer.impl, "sinks", None)
    return PagedKV(keys, values, table, layer.impl.scale, window, sinks, *scales)


def _split(storage: Tensor) -> tuple[Tensor, ...]:
    """[blocks, G, block size, 2·S] -> keys and values. On the CPU a page's keys come first."""
    if storage.device.type == "cpu":
        return storage.unflatten(3, (2, -1)).flatten(2, 3).chunk(2, 2)
    return storage.chunk(2, 3)


def check_attention(layer: AttentionLayer) -> None:
    """Refuse what our kernels do not compute."""
    own = str(layer.act_dtype).removeprefix("torch.")
    if layer.kv_cache_dtype not in ("auto", own, *fp8.DTYPES):
        raise UserError(
            f"--decoding cannot read a KV cache in {layer.kv_cache_dtype}; "
            "pass --kv-cache-dtype fp8 or auto."
        )
    if layer.kv_cache_dtype in fp8.DTYPES and layer._k_scale.numel() > 1:
        raise UserError(
            "--decoding cannot read an FP8 KV cache with a scale for each head; "
            f"pass --kv-cache-dtype {own}."
        )
    alibi, cap = (getattr(layer.impl, name, None) for name in ("alibi_slopes", "logits_soft_cap"))
    if cap or alibi is not None:
        raise UserError("--decoding does not support ALiBi or soft caps; use another model.")
    if isinstance(layer, MLAAttention):
        if layer.use_sparse:
            raise UserError("--decoding does not support sparse attention; use another model.")
    elif layer.head_size_v != layer.head_size:
        raise UserError("--decoding needs keys and values of one size; use another model.")
    elif layer.attn_backend.forward_includes_kv_cache_update:
        raise _wrong_backend(layer)


def check_layout(layer: AttentionLayer) -> None:
    """Write through vLLM's kernel and read back through our view, in the block that it reserves."""
    storage = layer.kv_cache
    slot = torch.ones(1, dtype=torch.int64, device=storage.device)
    cache = _view(layer, storage, torch.zeros_like(slot)[None])
    shape = (2, 1, layer.num_kv_heads, layer.head_size)
    ramp = torch.linspace(-1, 1, torch.Size(shape).numel()).view(shape)
    key, value = cache.rounded(*ramp.to(storage.device, layer.act_dtype))  # no ties to round
    if isinstance(layer, MLAAttention):
        value, rotary = key.split([layer.kv_lora_rank, layer.qk_rope_head_dim], -1)
        how = layer.kv_cache_dtype, layer._k_scale
        layer.impl.do_kv_cache_update(value[:, 0], rotary, storage, slot, *how)
    else:
        layer.impl.do_kv_cache_update(layer, key, value, storage, slot)
    read = cache.read(cache.locate(0, slot), key.dtype)
    readable = all(map(torch.equal, read, (key, value))) and cache.keys.stride(-1) == 1
    storage[0].zero_()
    if not readable:
        raise _wrong_backend(layer)


def _wrong_backend(layer: AttentionLayer) -> UserError:
    readable = "TRITON_MLA" if isinstance(layer, MLAAttention) else "FLASH_ATTN or TRITON_ATTN"
    return UserError(
        f"--decoding cannot read the KV cache of {layer.attn_backend.get_name()}; "
        f"pass --attention-backend {readable}."
    )
