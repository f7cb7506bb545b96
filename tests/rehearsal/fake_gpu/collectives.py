"""The links between ranks. This process is rank 0, and the other rank agrees with it.

vLLM's own communicator still chooses among its all-reduce kernels.
"""

import functools
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import _symmetric_memory as symmetric
from torch.testing._internal.distributed import fake_pg

_ONE_SHOT_BYTES = 1024 * 8 * 16  # 16 for each thread of eight blocks: trtllm_mnnvl_allreduce.cuh


def _everyone_says_the_same(answers, ours, group=None):
    answers[:] = [ours] * len(answers)


def install(device, mode):
    from vllm import _custom_ops
    from vllm.distributed import parallel_state
    from vllm.distributed.device_communicators import pynccl_wrapper, shm_broadcast

    start, new_group = dist.init_process_group, dist.new_group
    dist.init_process_group = lambda world_size, rank, **_: start(
        "fake", store=fake_pg.FakeStore(), world_size=world_size, rank=rank
    )
    dist.new_group = lambda ranks=None, **_: new_group(ranks, backend="fake")
    dist.broadcast_object_list = lambda *_, **__: None
    dist.all_gather_object = _everyone_says_the_same
    parallel_state.in_the_same_node_as = lambda group, source_rank=0: [True] * group.size()
    shm_broadcast.MessageQueue.create_from_process_group = lambda *_, **__: None
    torch.cuda.can_device_access_peer = lambda *_: True

    class Nccl:
        def __init__(self, *_):
            pass

        def __getattr__(self, name):
            return functools.partial(self._call, name)

        def _call(self, name, *_, **__):
            if name in ("ncclAllReduce", "ncclAllGather", "ncclReduceScatter", "ncclBroadcast"):
                device.launch(f"nccl::{name}")
            return pynccl_wrapper.ncclUniqueId() if name == "ncclGetUniqueId" else 1

    from vllm.distributed.device_communicators import pynccl

    pynccl.NCCLLibrary = Nccl
    vars(_custom_ops).update(
        allocate_shared_buffer_and_handle=lambda _: (1, b""),
        open_mem_handle=lambda _: 1,
        free_shared_buffer=lambda _: None,
        init_custom_ar=lambda *_: 1,
        dispose=lambda _: None,
        register_buffer=lambda *_: None,
        get_graph_buffer_ipc_meta=lambda _: ([], []),
        register_graph_buffers=lambda *_: None,
    )
    multicast = device.card.nvlink and device.card.sm >= 90
    symmetric.empty = torch.empty
    symmetric.rendezvous = lambda buffer, _: SimpleNamespace(
        multicast_ptr=int(multicast), get_buffer=lambda *_, **__: buffer
    )
    if multicast:
        _install_multicast(device)


def _install_multicast(device):
    """An NVSwitch. FlashInfer's all-reduce keeps its choice of kernel, and the kernel's limit."""
    from flashinfer import comm
    from flashinfer.comm import trtllm_mnnvl_ar as mnnvl

    strategies = mnnvl.MNNVLAllreduceFusionStrategy

    class Workspace(mnnvl.MNNVLAllReduceFusionWorkspace):
        mc_ptr = _destroyed = 1

        def __init__(self, world_size, max_token_num, hidden_dim, dtype, **_):
            self.world_size = world_size
            self.buffer_size_bytes = self.get_required_buffer_size_bytes(
                world_size, max_token_num, hidden_dim, dtype
            )

    def all_reduce(input, workspace, **_):
        rows, width = input.shape
        strategy = strategies.select_strategy(workspace.world_size, rows, width, input.dtype)
        if strategy is strategies.ONESHOT and width > (limit := _ONE_SHOT_BYTES // input.itemsize):
            raise RuntimeError(
                f"Hidden Dimension {width} exceeds the maximum supported hidden dimension ({limit})"
            )
        device.launch("flashinfer::allreduce_fusion")
        return torch.empty_like(input)

    comm.create_allreduce_fusion_workspace, comm.allreduce_fusion = Workspace, all_reduce
