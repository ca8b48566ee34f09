"""Each op in float64, written from its definition and sharing no code with the package's references."""

import torch


def rotate(x, cos_sin):
    """Column i and column half + i are one complex number, and rotating multiplies it."""
    half = cos_sin.shape[1] // 2
    x, cos_sin = x.double(), cos_sin.double()[:, None]
    turned = torch.complex(x[..., :half], x[..., half : 2 * half]) * torch.complex(*cos_sin.split(half, -1))
    return torch.cat([turned.real, turned.imag, x[..., 2 * half :]], -1)


def mrope(positions, query, key, table, head_size, sections, interleaved, q_weight, k_weight, offset, eps):
    rows = table[positions.long()].unflatten(-1, (2, -1))
    if positions.ndim == 2:
        time, height, width = sections
        if interleaved:
            height_columns, width_columns = slice(1, 3 * height, 3), slice(2, 3 * width, 3)
        else:
            height_columns, width_columns = slice(time, time + height), slice(time + height, None)
        rows[0, ..., height_columns] = rows[1, ..., height_columns]
        rows[0, ..., width_columns] = rows[2, ..., width_columns]
        rows = rows[0]

    results = []
    for x, weight in (query, q_weight), (key, k_weight):
        heads = x.double().reshape(len(x), x.shape[1:].numel() // head_size, head_size)
        if weight is not None:
            heads = heads / (heads.square().mean(-1, keepdim=True) + eps).sqrt() * (weight.double() + offset)
        results.append(rotate(heads, rows.flatten(1)).reshape(x.shape))
    return results


def rotary_pack(qkv, cos_sin, windows, window_heads, padded_size):
    query, key, value = qkv.unbind(1)
    heads, size = query.shape[1:]
    packed = torch.stack([rotate(query, cos_sin), rotate(key, cos_sin), value.double()], 1)
    packed = torch.nn.functional.pad(packed, (0, padded_size - size))
    starts = [min(window * heads // windows, heads - window_heads) for window in range(windows)]
    return torch.stack([packed.narrow(2, start, window_heads) for start in starts])


def layer_norm(x, weight, bias, eps):
    """The result, and the magnitude of the terms that went into it."""
    x, weight, bias = x.double(), weight.double(), bias.double()
    centered = x - x.mean(-1, keepdim=True)
    scale = weight / (centered.square().mean(-1, keepdim=True) + eps).sqrt()
    return centered * scale + bias, (x.abs() + x.abs().mean(-1, keepdim=True)) * scale.abs() + bias.abs()


def attention(query, key, value, query_lengths, key_lengths, scale):
    frames = zip(query.split(query_lengths), key.split(key_lengths), value.split(key_lengths), strict=True)
    results = []
    for q, k, v in frames:
        weights = (torch.einsum("qhd,khd->hqk", q.double(), k.double()) * scale).softmax(-1)
        results.append(torch.einsum("hqk,khd->qhd", weights, v.double()))
    return torch.cat(results)
