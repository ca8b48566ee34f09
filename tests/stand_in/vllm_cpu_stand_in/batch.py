"""Builds a step's token ids, positions and cache slots from the state of its requests.

State tensors have a row for each live request, and `idx_mapping` lists the rows of those in this step. The names of
the kernels and of their parameters are vLLM's. 0.23 needs only `fill_slots`.
"""

from itertools import pairwise

import torch

__all__ = [
    "combine_sampled_and_draft_tokens_cpu",
    "compute_slot_mapping_cpu",
    "gather_block_table_cpu",
    "get_prompt_logprobs_token_ids_cpu",
    "post_update_cpu",
    "prepare_mrope_positions_cpu",
    "prepare_pos_seq_lens_cpu",
    "prepare_prefill_inputs_cpu",
]


def _requests(idx_mapping, query_start_loc):
    """For each request in the step: its row of the state, and its slice of the step's tokens."""
    for row, (start, end) in zip(idx_mapping.tolist(), pairwise(query_start_loc.tolist()), strict=False):
        yield row, slice(start, end)


def _places(tokens, num_computed):
    """Where a request's tokens in this step lie in its whole sequence."""
    return num_computed + torch.arange(tokens.stop - tokens.start)


def fill_slots(query_start_loc, positions, block_table, slot_mapping, block_size, idx_mapping=None):
    rows = torch.arange(len(query_start_loc) - 1) if idx_mapping is None else idx_mapping
    for row, tokens in _requests(rows, query_start_loc):
        blocks = block_table[row, positions[tokens] // block_size].long()
        slot_mapping[tokens] = blocks * block_size + positions[tokens] % block_size


def compute_slot_mapping_cpu(
    block_table, slot_mapping, idx_mapping, query_start_loc, positions, block_size, mapping_enabled, pad_slot_id
):
    slot_mapping.fill_(pad_slot_id)
    if mapping_enabled:
        fill_slots(query_start_loc, positions, block_table, slot_mapping, block_size, idx_mapping)


def gather_block_table_cpu(block_table, output, idx_mapping, num_blocks, num_reqs_padded):
    for index, row in enumerate(idx_mapping.tolist()):
        output[index, : num_blocks[row]] = block_table[row, : num_blocks[row]]
    output[len(idx_mapping) : num_reqs_padded] = 0


def prepare_prefill_inputs_cpu(
    input_ids, next_prefill_tokens, idx_mapping, query_start_loc, all_token_ids, prefill_len, num_computed_tokens
):
    for row, tokens in _requests(idx_mapping, query_start_loc):
        if num_computed_tokens[row] < prefill_len[row]:
            input_ids[tokens] = all_token_ids[row, _places(tokens, num_computed_tokens[row])]


def get_prompt_logprobs_token_ids_cpu(num_tokens, query_start_loc, idx_mapping, num_computed_tokens, all_token_ids):
    """The token that follows each of the step's tokens."""
    following = torch.zeros(num_tokens, dtype=torch.long)
    for row, tokens in _requests(idx_mapping, query_start_loc):
        following[tokens] = all_token_ids[row, _places(tokens, num_computed_tokens[row]) + 1]
    return following


def prepare_pos_seq_lens_cpu(idx_mapping, query_start_loc, num_computed_tokens, pos, seq_lens):
    seq_lens.zero_()
    for index, (row, tokens) in enumerate(_requests(idx_mapping, query_start_loc)):
        pos[tokens] = _places(tokens, num_computed_tokens[row])
        seq_lens[index] = num_computed_tokens[row] + tokens.stop - tokens.start


def prepare_mrope_positions_cpu(
    positions, prefill_positions, prefill_delta, idx_mapping, query_start_loc, prefill_lens, num_computed_tokens
):
    axes = len(positions)
    for row, tokens in _requests(idx_mapping, query_start_loc):
        places = _places(tokens, num_computed_tokens[row])
        if num_computed_tokens[row] < prefill_lens[row]:
            positions[:, tokens] = prefill_positions[axes * row : axes * (row + 1), places]
        else:
            positions[:, tokens] = places + prefill_delta[row]


def combine_sampled_and_draft_tokens_cpu(
    input_ids,
    idx_mapping,
    last_sampled_tokens,
    query_start_loc,
    seq_lens,
    prefill_len,
    draft_tokens,
    cu_num_logits,
    num_logits,
    num_new_sampled_tokens,
):
    """Feed each decoding request its last sample, and return the tokens whose logits are needed."""
    if num_logits != len(idx_mapping):
        raise NotImplementedError("The CPU stand-in does not support speculative decoding")
    for index, (row, tokens) in enumerate(_requests(idx_mapping, query_start_loc)):
        if seq_lens[index] > prefill_len[row]:
            input_ids[tokens.stop - 1] = last_sampled_tokens[row]
    return query_start_loc[1 : num_logits + 1].long() - 1


def post_update_cpu(
    idx_mapping,
    num_computed_tokens,
    last_sampled_tokens,
    output_bin_counts,
    sampled_tokens,
    num_sampled,
    num_rejected,
    query_start_loc,
    all_token_ids,
    total_len,
):
    """Append the step's samples to the state."""
    for index, row in enumerate(idx_mapping.tolist()):
        if row < 0:
            continue
        for token in sampled_tokens[index, : num_sampled[index]].tolist():
            last_sampled_tokens[row] = all_token_ids[row, total_len[row]] = token
            total_len[row] += 1
            if output_bin_counts is not None:
                output_bin_counts[row, token] += 1
        scheduled = 0 if query_start_loc is None else query_start_loc[index + 1] - query_start_loc[index]
        num_computed_tokens[row] += scheduled - num_rejected[index]
