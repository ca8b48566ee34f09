"""The cost model: seconds for arithmetic, memory passes, bytes sent, collective latency and kernel launches."""

from collections.abc import Sequence
from math import gcd
from operator import add

from vllm_ascend_vit.planning.heads import window_heads
from vllm_ascend_vit.planning.plan import padding_is_last
from vllm_ascend_vit.planning.profile import DeviceProfile
from vllm_ascend_vit.planning.shape import TowerShape

# Four linear layers, two norms, the rotary, attention and GELU.
_LAUNCHES_PER_BLOCK = 9


class CostModel:
    """Times are for the whole depth of the tower. No exchange is assumed to overlap with arithmetic."""

    def __init__(self, shape: TowerShape, profile: DeviceProfile, ranks: int, item_size: int) -> None:
        self.shape, self.profile, self.ranks, self.item_size = shape, profile, ranks, item_size
        self.link_rate = profile.link_rate(ranks)
        self._memory_seconds = item_size / profile.memory_bytes_per_second

        self.linear_seconds = 2 * shape.weights_per_patch / profile.linear_flops
        # Values read and written outside the matmuls: two fused add-and-norms; then the rotary and GELU.
        self.norm_seconds = shape.depth * 8 * shape.width * self._memory_seconds
        inner_values = 6 * shape.width + shape.mlp_matrices * shape.mlp_size
        self.inner_pass_seconds = shape.depth * inner_values * self._memory_seconds
        block_pair_seconds = 4 * shape.width / profile.attention_flops
        self.pair_seconds = shape.full_blocks * block_pair_seconds
        self.window_seconds = len(shape.window_blocks) * shape.window_side**2 * block_pair_seconds
        self.patch_seconds = self.linear_seconds + self.norm_seconds + self.inner_pass_seconds + self.window_seconds

        # However few its patches, a pass reads every weight.
        self.weight_seconds = shape.weights * self._memory_seconds

        # Q, K and V go out and the attention output comes back.
        row_bytes = window_heads(shape.heads, ranks) * shape.head_size * item_size
        self._bytes_to_a_peer = shape.full_blocks * 4 * row_bytes
        self._more_attention_calls = min(2, ranks // gcd(shape.heads, ranks) - 1)

    def frame_seconds(self, patches: int) -> float:
        """One whole frame on one rank."""
        return patches * (self.patch_seconds + patches * self.pair_seconds)

    def pass_seconds(
        self, whole_seconds: Sequence[float], shards: Sequence[int], pairs: int, most_patches: int
    ) -> float:
        """One pass, from each rank's time in whole frames, its shard, and the shared frames' query-key pairs.

        The exchanges are barriers, so the slowest rank before them and the attention between them add up.
        """
        busiest = max(map(add, whole_seconds, [shard * self.patch_seconds for shard in shards]))
        seconds = max(busiest, self.weight_seconds) + self.gather_seconds(most_patches)
        launches = 0
        if pairs:
            seconds += pairs * self.pair_seconds / self.ranks + self._exchange_seconds(shards)
            # Two collectives and the unpacking; whole frames beside them have their own rotary and attention.
            launches = 3 + self._more_attention_calls + 2 * any(whole_seconds)
        return self.with_launches(seconds, self.shape.full_blocks * launches)

    def with_launches(self, device_seconds: float, more_launches: int) -> float:
        """The host queues kernels while the device works, so the slower of the two sets the time."""
        launches = self.shape.depth * _LAUNCHES_PER_BLOCK + more_launches
        return max(device_seconds, launches * self.profile.launch_seconds)

    def _exchange_seconds(self, shards: Sequence[int]) -> float:
        unpacking = 2 * max(shards) * self.shape.width * self._memory_seconds
        per_block = 2 * self.profile.collective_seconds + unpacking
        return self.shape.full_blocks * per_block + self._link_seconds(shards) + min(self._uneven_seconds(shards))

    def _link_seconds(self, shards: Sequence[int]) -> float:
        """Each shard goes to every peer, so the largest sets the time, and padding the others adds none."""
        return max(shards) * (self.ranks - 1) * self._bytes_to_a_peer / self.link_rate

    def _uneven_seconds(self, shards: Sequence[int]) -> tuple[float, float]:
        """What it adds that the shards differ: sent as they are, and padded."""
        if min(shards) == max(shards):
            return 0.0, 0.0
        as_they_are = (self.profile.uneven_slowdown - 1) * self._link_seconds(shards)
        if padding_is_last(shards):
            return as_they_are, 0.0
        # One copy closes the gaps on arrival, and another opens them for the way back.
        copies = 2 * sum(shards) * self._bytes_to_a_peer / self.profile.memory_bytes_per_second
        return as_they_are, copies + 2 * self.shape.full_blocks * self.profile.launch_seconds

    def pads(self, shards: Sequence[int]) -> bool:
        as_they_are, padded = self._uneven_seconds(shards)
        return padded < as_they_are

    @property
    def may_pad(self) -> bool:
        return self.profile.uneven_slowdown > 1

    def exchange_bytes(self, sent_rows: int) -> int:
        """Sent between ranks in the blocks, by all ranks together."""
        return sent_rows * (self.ranks - 1) * self._bytes_to_a_peer

    def gather_bytes(self, most_patches: int) -> int:
        """Sent by all ranks together. Every shard is padded to the largest."""
        tokens = most_patches // self.shape.merge_unit
        return self.ranks * (self.ranks - 1) * tokens * self.shape.embedding_size * self.item_size

    def gather_seconds(self, most_patches: int) -> float:
        if self.ranks == 1:
            return 0.0
        return self.profile.collective_seconds + self.gather_bytes(most_patches) / self.ranks / self.link_rate
