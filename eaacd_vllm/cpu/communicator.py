"""The two collectives that a data-parallel MoE needs, and vLLM's CPU communicator lacks.

Ranks have different numbers of tokens, which gloo cannot gather. So both are sums over all tokens.
"""

from torch import Tensor
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class TorchCpuCommunicator(CpuCommunicator):
    def all_gatherv(
        self, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> Tensor | list[Tensor]:
        if isinstance(input_, list):
            return [self._gathered(tensor, dim, sizes) for tensor in input_]
        return self._gathered(input_, dim, sizes)

    def reduce_scatterv(
        self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> Tensor:
        parts = self.all_reduce(input_.clone()).split(
            sizes or input_.shape[dim] // self.world_size, dim
        )
        return parts[self.rank_in_group].contiguous()

    def _gathered(self, own: Tensor, dim: int, sizes: list[int] | None) -> Tensor:
        sizes, shape = sizes or [own.shape[dim]] * self.world_size, list(own.shape)
        shape[dim] = sum(sizes)
        whole = own.new_zeros(shape)
        whole.split(sizes, dim)[self.rank_in_group].copy_(own)
        return self.all_reduce(whole)
