"""A vLLM plugin that makes a sum over ranks come out a little different on the second one."""

ENTRY_POINTS = {"vllm.general_plugins": {"uneven": "tests.support.uneven_ranks:install"}}


def install():
    from vllm.distributed.parallel_state import GroupCoordinator

    def all_reduce(group, x, stock=GroupCoordinator.all_reduce):
        total = stock(group, x)
        return total * (1 + 1e-5 * group.rank_in_group) if x.dim() == 3 else total

    GroupCoordinator.all_reduce = all_reduce
