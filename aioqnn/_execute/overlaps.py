"""Finds which of a call's arrays share memory, without comparing each with every other."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .._model.arrays import Array
from .._qnn.abi import address_of

#: Up to this many arrays, it is quickest to ask NumPy about each pair.
_FEW = 8


class _Span(NamedTuple):
    start: int
    end: int
    place: int  # the array's index in the caller's list


def _bounds(array: Array) -> tuple[int, int]:
    if array.flags.c_contiguous:
        start = address_of(array)
        return start, start + array.nbytes
    reach = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    start = array.ctypes.data + sum(way for way in reach if way < 0)
    return start, start + sum(map(abs, reach)) + array.itemsize


def _clusters(arrays: Sequence[Array]) -> Iterator[list[_Span]]:
    """Yield each group of two or more `arrays` whose address ranges overlap.

    A group lists each array's start address, end address and index in `arrays`.
    """
    spans = sorted((*_bounds(array), place) for place, array in enumerate(arrays) if array.size)
    first = reached = 0
    for at, (start, end, _) in enumerate([*spans, (2**64, 0, 0)]):
        if start >= reached:
            if at - first > 1:
                yield [_Span(*span) for span in spans[first:at]]
            first = at
        if end > reached:
            reached = end


def may_overlap(arrays: Sequence[Array]) -> set[int]:
    """The indexes of the `arrays` that may share memory with another of them.

    It compares only address ranges, so arrays that interleave count too.
    """
    return {span.place for cluster in _clusters(arrays) for span in cluster}


def overlapping(arrays: Sequence[Array]) -> tuple[int, int] | None:
    """The indexes of two `arrays` that share at least one byte, or None if no two do.

    The test is exact, so arrays that only interleave, such as two columns of a matrix, do not
    count.
    """
    for cluster in _clusters(arrays):
        places = [span.place for span in cluster]
        pairs = (
            itertools.combinations(places, 2)
            if len(cluster) <= _FEW
            else _candidate_pairs(arrays, cluster)
        )
        for one, other in pairs:
            if np.shares_memory(arrays[one], arrays[other]):
                return min(one, other), max(one, other)
    return None


def overlaps_itself(array: Array) -> bool:
    """Whether two elements of `array` share a byte, as those of a broadcast array do."""
    if array.flags.forc:  # it is contiguous, which an empty array is too
        return False
    reach = array.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if stride < reach and size > 1:
            break
        reach += (size - 1) * stride
    else:  # each axis steps over all the finer ones, as in any slice of an ordinary array
        return False
    # Two elements differ first on some axis, and only the distance between them matters.
    for axis in range(array.ndim):
        rest = array[(0,) * axis]
        if np.shares_memory(rest[:1], rest[1:]):
            return True
    return False


def _candidate_pairs(arrays: Sequence[Array], cluster: list[_Span]) -> Iterator[tuple[int, int]]:
    """Yield the indexes of each pair of `arrays` in `cluster` that may share bytes.

    `cluster` lists arrays whose address ranges overlap. Each array's bytes are marked on a map of
    that memory, and one that meets a marked byte is paired with all those before it.
    """
    start = cluster[0].start
    marks = np.zeros(max(span.end for span in cluster) - start, np.uint8)
    for at, span in enumerate(cluster):
        array = arrays[span.place]
        offset = array.ctypes.data - start
        its: Array = np.ndarray(
            (*array.shape, array.itemsize), np.uint8, marks, offset, (*array.strides, 1)
        )
        if its.any():
            yield from ((earlier.place, span.place) for earlier in cluster[:at])
        its[...] = 1
