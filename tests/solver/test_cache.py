import numpy as np

from gpusmo.solver.cache import Directory

BOUNDS = np.array([0, 7, 10, 30])


def directory(slots):
    return Directory(30, BOUNDS, np.arange(3), 360 + slots * (30 * 4 + 48), 4)


def ask(cache, rows, segment=0):
    return cache.assign(np.array(rows), np.full(len(rows), segment))


def test_every_offset_holds_the_values_of_its_key():
    cache, random = directory(5), np.random.default_rng(0)
    held, widths = np.full(cache.size, -1), np.diff(BOUNDS)
    for _ in range(300):
        rows, segments = random.integers(12, size=14), random.integers(3, size=14)
        offsets, missing = cache.assign(rows, segments)
        keys = rows * 3 + segments
        assert len(set(keys[missing])) == len(missing)
        for k in missing:
            held[offsets[k] : offsets[k] + widths[segments[k]]] = keys[k]
        for k in np.flatnonzero(offsets >= 0):
            assert (held[offsets[k] : offsets[k] + widths[segments[k]]] == keys[k]).all()
        for segment in range(3):
            wanted = set(rows[segments == segment])
            assert len(set(rows[(segments == segment) & (offsets >= 0)])) == min(5, len(wanted))


def test_the_least_recently_used_row_goes_first():
    cache = directory(3)
    for row in 1, 2, 3, 1, 4:
        ask(cache, [row])
    assert ask(cache, [1, 3, 4])[1].tolist() == []
    assert ask(cache, [2])[1].tolist() == [0]


def test_no_room_means_no_offsets():
    offsets, missing = ask(directory(0), [1, 2])
    assert offsets.tolist() == [-1, -1]
    assert len(missing) == 0
