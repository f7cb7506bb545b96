"""The model runner's bookkeeping. `slots` maps each row of the batch to its request's state."""

import torch
from torch import Tensor

from eaacd_vllm.cpu.registry import op, spans


@op
def init_cpu_memory_env(nodes: list[int]) -> None:
    """NUMA binding, which is left to the operating system."""


@op
def gather_block_table_cpu(
    table: Tensor, out: Tensor, slots: Tensor, num_blocks: Tensor, padded_rows: int
) -> None:
    for row, slot in enumerate(slots.tolist()):
        used = int(num_blocks[slot])
        out[row, :used] = table[slot, :used]


@op
def compute_slot_mapping_cpu(
    table: Tensor,
    out: Tensor,
    slots: Tensor,
    query_start_loc: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    padding: int,
) -> None:
    out.fill_(padding)
    if enabled:
        for slot, start, end in spans(slots, query_start_loc):
            at = positions[start:end]
            out[start:end] = table[slot, at // block_size].long() * block_size + at % block_size


@op
def prepare_mrope_positions_cpu(
    out: Tensor,
    of_prompts: Tensor,
    shifts: Tensor,
    slots: Tensor,
    query_start_loc: Tensor,
    prefill_lens: Tensor,
    computed: Tensor,
) -> None:
    """A vision model's positions, [axes, tokens]. Generated text counts on from its prompt's."""
    for slot, start, end in spans(slots, query_start_loc):
        at = torch.arange(end - start) + computed[slot]
        if computed[slot] < prefill_lens[slot]:
            out[:, start:end] = of_prompts.unflatten(0, (-1, len(out)))[slot][:, at]
        else:
            out[:, start:end] = at + shifts[slot]


@op
def prepare_prefill_inputs_cpu(
    input_ids: Tensor,
    next_tokens: Tensor,
    slots: Tensor,
    query_start_loc: Tensor,
    tokens: Tensor,
    prefill_len: Tensor,
    computed: Tensor,
) -> None:
    for slot, start, end in spans(slots, query_start_loc):
        done, total = int(computed[slot]), int(prefill_len[slot])
        if done < total:
            stop = done + end - start
            input_ids[start:end] = tokens[slot, done:stop]
            for ahead in range(len(next_tokens)):
                next_tokens[ahead, slot] = tokens[slot, stop + ahead] if stop + ahead < total else 0


@op
def prepare_pos_seq_lens_cpu(
    slots: Tensor, query_start_loc: Tensor, computed: Tensor, positions: Tensor, seq_lens: Tensor
) -> None:
    seq_lens.zero_()
    for row, (slot, start, end) in enumerate(spans(slots, query_start_loc)):
        done = int(computed[slot])
        seq_lens[row] = done + end - start
        positions[start:end] = torch.arange(done, done + end - start)


@op
def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor,
    slots: Tensor,
    last_sampled: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    drafts: Tensor,
    cu_num_logits: Tensor,
    num_logits: int,
    num_new: int,
) -> Tensor:
    """Feed each decoding request its last sampled token; return the rows that get logits."""
    if num_new != 1 or num_logits != len(slots):
        raise NotImplementedError("The CPU platform has no speculative decoding.")
    last = query_start_loc[1 : num_logits + 1].long() - 1
    decoding = seq_lens[:num_logits] > prefill_len[slots]
    input_ids[last[decoding]] = last_sampled[slots[decoding], 0].to(input_ids.dtype)
    return last


@op
def post_update_cpu(
    slots: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    counts: Tensor | None,
    sampled: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor | None,
    tokens: Tensor,
    total_len: Tensor,
) -> None:
    for row, slot in enumerate(slots.tolist()):
        if slot < 0:
            continue
        for token in sampled[row, : int(num_sampled[row])].tolist():
            if (length := int(total_len[slot])) < tokens.shape[1]:
                tokens[slot, length] = token
            last_sampled[slot] = token
            total_len[slot] += 1
            if counts is not None:
                counts[slot, token] += 1
        if query_start_loc is not None:
            computed[slot] += query_start_loc[row + 1] - query_start_loc[row]
        computed[slot] -= num_rejected[row]


@op
def get_prompt_logprobs_token_ids_cpu(
    num_tokens: int, query_start_loc: Tensor, slots: Tensor, computed: Tensor, tokens: Tensor
) -> Tensor:
    """The token that follows each row of the batch."""
    out = torch.zeros(num_tokens, dtype=torch.int64)
    for slot, start, end in spans(slots, query_start_loc):
        targets = tokens[slot, int(computed[slot]) + 1 :][: end - start]
        out[start : start + len(targets)] = targets
    return out
