"""The uneven collectives that experts need under data parallelism. gloo has none, so both are all-reduces."""

from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class StandInCommunicator(CpuCommunicator):
    def all_gatherv(self, input_, dim=0, sizes=None):
        if isinstance(input_, list):
            return [self.all_gatherv(tensor, dim, sizes) for tensor in input_]
        shape = list(input_.shape)
        shape[dim] = sum(sizes)
        whole = input_.new_zeros(shape)
        whole.split(sizes, dim)[self.rank_in_group].copy_(input_)
        return self.all_reduce(whole)

    def reduce_scatterv(self, input_, dim=-1, sizes=None):
        return self.all_reduce(input_.clone()).split(sizes, dim)[self.rank_in_group]
