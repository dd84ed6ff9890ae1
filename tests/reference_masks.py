"""The masks as docs/reproducibility.md specifies them, written apart from the C++."""

import numpy as np

LOW = 0xFFFFFFFF


def philox(counter, key):
    a, b, c, d = (np.asarray(word, np.uint64) for word in np.broadcast_arrays(*counter))
    k0, k1 = map(int, key)
    for _ in range(10):
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = (second >> 32) ^ b ^ k0, second & LOW, (first >> 32) ^ d ^ k1, first & LOW
        k0, k1 = (k0 + 0x9E3779B9) & LOW, (k1 + 0xBB67AE85) & LOW
    return a, b, c, d


def element_ids(row_shape):
    ids = np.zeros(row_shape, np.uint64)
    for axis, coordinate in enumerate(np.indices(row_shape, np.uint64)[::-1]):
        low, high, _, _ = philox((axis, 0, 0, 0), (0, 0))
        ids += coordinate * np.uint64(1 << 32 * axis if axis < 2 else low | high << 32)
    return ids


def draws(seed, site, n_samples, rows, row_shape, stream=0):
    """16-bit numbers [samples, rows, ...]."""
    key = philox((site, 0, 0, 0), (seed & LOW, seed >> 32))[:2]
    ids = element_ids(row_shape)
    result = np.empty((n_samples, len(rows), *row_shape), np.int64)
    for sample in range(n_samples):
        for position, row in enumerate(rows):
            words = philox((ids & LOW, ids >> 32, row, sample // 8 | stream << 31), key)
            result[sample, position] = (words[sample % 8 // 2] >> 16 * (sample % 2)) & 0xFFFF
    return result


def keep_masks(seed, site, rate, *sizes):
    return draws(seed, site, *sizes) >= round(rate * 65536)


def uniforms(seed, site, *sizes):
    return (
        (draws(seed, site, *sizes) << 7 | draws(seed, site, *sizes, stream=1) >> 9) + 0.5
    ) / 2**23
