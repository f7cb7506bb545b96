"""Each takes one fix out again, from vLLM's side, in the process that is about to start."""

import functools


def new_stream():
    """Our graphs are captured on a stream that vLLM has not seen."""
    import torch
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    capture = GPUModelRunner.capture_model

    @functools.wraps(capture)
    def then_forget_the_stream(runner, **options):
        size = capture(runner, **options)
        runner.cudagraph_manager.capture_stream = torch.cuda.Stream()
        return size

    GPUModelRunner.capture_model = then_forget_the_stream


def flat_sums():
    """Attention weights are summed over the ranks as a matrix."""
    from vllm.distributed.parallel_state import GroupCoordinator

    reduce = GroupCoordinator.all_reduce
    GroupCoordinator.all_reduce = lambda group, x: reduce(group, x.squeeze(1)).view_as(x)
