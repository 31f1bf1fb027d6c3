"""A step on the CPU: arrays of any layout, and sparse rows, turned into runs for the kernels."""

import ctypes
import functools
import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tfadam._kernels import loops
from tfadam._kernels.threads import Team
from tfadam._rule import Coefficients, Form, Number
from tfadam._state import Array, Clock, moment_dtype
from tfadam._variants import HOST, Settings

Column: TypeAlias = Any  # 8-byte words, as bytes or a contiguous array

_HEADER, _BLOCK = struct.Struct("qq"), struct.Struct(f"q{len(Coefficients._fields)}d")
_ARITHMETIC = {"float64": HOST[np.dtype("f8")]} | dict.fromkeys(
    ("float32", "float16", "bfloat16"), HOST[np.dtype("f4")]
)


def column(words: Sequence[int]) -> bytes:
    return struct.pack(f"{len(words)}q", *words)


def address(array: Array) -> int:
    return array.ctypes.data


@functools.cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy takes microseconds to spell it


def as_reals(array: Array) -> Array:
    return array[..., None].view(array.real.dtype) if array.dtype.kind == "c" else array


class _Job:
    def __init__(self, kernel: Any) -> None:
        self.kernel, self.blocks, self.elements = kernel, 0, 0
        self.parts: list[Column] = []


class Sweep:
    """Collects blocks of runs, and then calls each kernel once."""

    def __init__(self, team: Team | None = None) -> None:
        self.team = team
        self._jobs: dict[int, _Job] = {}

    def add(self, kernel: Any, k: Coefficients, runs: int, elements: int, *columns: Column) -> "Sweep":
        if (job := self._jobs.get(id(kernel))) is None:
            job = self._jobs[id(kernel)] = _Job(kernel)
        job.blocks += 1
        job.elements += elements
        job.parts += (_BLOCK.pack(runs, *k), *columns)
        return self

    def run(self) -> None:
        team = self.team
        for job in self._jobs.values():
            words = ctypes.c_char.from_buffer(bytearray().join([_HEADER.pack(0, job.blocks), *job.parts]))
            if team and (worthwhile := job.elements // team.elements_per_thread) > 1 and (size := team.size()) > 1:
                team.run(job.kernel, words, min(worthwhile, size))
            else:
                job.kernel(ctypes.byref(words))


class Flat(NamedTuple):
    """Variables whose weights, moments and gradient each fill a block of memory in the same order."""

    dtype: str
    gradient_dtype: str
    lengths: Sequence[int]
    columns: bytes  # lengths, w, m, v, vhat, gradients

    def squares(self, settings: Settings, team: Team) -> Array:
        gradients = self.columns[-8 * len(self.lengths) :]
        return flat_squares(self.gradient_dtype, self.lengths, gradients, settings, team)

    def apply(self, settings: Settings, clock: Clock, scale: Number, sweep: Sweep) -> None:
        dtype, gradient_dtype, lengths, columns = self
        kernel, k, is_scaled = _prepared(dtype, gradient_dtype, *settings)
        scales = np.full(len(lengths), scale, np.float64) if is_scaled else bytes(8 * len(lengths))
        k = settings.corrected(k, _ARITHMETIC[dtype], *clock)
        sweep.add(kernel, k, len(lengths), sum(lengths), columns, scales)


@functools.lru_cache(maxsize=256, typed=True)  # typed, since np.float64(0.9) and 0.9 are different settings
def _prepared(dtype: str, gradient_dtype: str, *values: Any) -> tuple[Any, Coefficients, bool]:
    settings = Settings(*values)
    form = settings.form()
    return loops.update(dtype, gradient_dtype, form), settings.uncorrected(_ARITHMETIC[dtype]), form.scales


class Strided(NamedTuple):
    """One variable in any layout. What is not contiguous passes through a small buffer."""

    state: Sequence[Array]  # w, m, v and perhaps vhat
    gradient: Array

    def squares(self, settings: Settings, team: Team) -> Array:
        return strided_squares(self.gradient, settings, team)

    def apply(self, settings: Settings, clock: Clock, scale: Number, sweep: Sweep) -> None:
        state = [as_reals(array) for array in self.state]
        k = settings.coefficients(_ARITHMETIC[dtype_name(state[0].dtype)], *clock)
        _update_strided(settings.form(), k, state, as_reals(self.gradient), scale, sweep.team)


class Sparse(NamedTuple):
    """One variable, and slices of its gradient at `indices`, which has a row for each leading axis."""

    state: Sequence[Array]
    values: Array
    indices: Array

    def squares(self, settings: Settings, team: Team) -> Array:
        return strided_squares(self.values, settings, team)

    def apply(self, settings: Settings, clock: Clock, scale: Number, sweep: Sweep) -> None:
        state = [as_reals(array) for array in self.state]
        dtype, leading = dtype_name(state[0].dtype), state[0].shape[: len(self.indices)]
        k = settings.coefficients(_ARITHMETIC[dtype], *clock, sparse=True)
        form, absent = settings.form(sparse=True), settings.absent_form()
        flat_indices = np.ravel_multi_index(tuple(self.indices), leading)
        rows, totals = _sum_duplicates(form, k, as_reals(self.values), flat_indices, scale)
        form = form._replace(clamps=False, scales=False)

        if all(array.flags.c_contiguous for array in state):
            kernel = loops.update(dtype, dtype_name(totals.dtype), form, absent)
            runs = _runs(state, totals, rows, with_gaps=absent is not None)
            Sweep(sweep.team).add(kernel, k, runs.shape[1], int(runs[0].sum()), runs).run()
            return
        where = np.unravel_index(rows, leading)
        batch = [array[where] for array in state]
        _update_strided(form, k, batch, totals, scale, sweep.team)
        if absent is not None:
            _update_strided(absent, k, state, None, scale, sweep.team)
        for array, updated in zip(state, batch):
            array[where] = updated


Work: TypeAlias = Flat | Strided | Sparse


def _sum_duplicates(form: Form, k: Coefficients, values: Array, indices: Array, scale: Number) -> tuple[Array, Array]:
    """The distinct rows, ascending, and their clipped slices added up from zero, left to right."""
    values, width = np.ascontiguousarray(values), math.prod(values.shape[1:])
    rows, places = np.unique(indices, return_inverse=True)
    totals = np.zeros((len(rows), *values.shape[1:]), moment_dtype(values.dtype))
    kernel = loops.accumulate(dtype_name(values.dtype), Form(clamps=form.clamps, scales=form.scales))
    columns = (
        np.full(len(places), width),
        address(totals) + places * (width * totals.itemsize),
        address(values) + np.arange(len(places)) * (width * values.itemsize),
        np.full(len(places), scale, np.float64),
    )
    Sweep().add(kernel, k, len(places), values.size, *columns).run()
    return rows, totals


def _runs(state: Sequence[Array], totals: Array, rows: Array, with_gaps: bool) -> Array:
    """The columns for one pass over a table: a run for each row, and perhaps for each gap between."""
    width = math.prod(totals.shape[1:])
    starts = rows * width
    runs = np.zeros((7, 2 * len(rows) + 1 if with_gaps else len(rows)), np.int64)
    slices = address(totals) + np.arange(len(rows)) * (width * totals.itemsize)
    if with_gaps:
        starts = np.append(0, np.stack([starts, starts + width], axis=1))
        runs[0], runs[5, 1::2] = np.diff(starts, append=state[0].size), slices
    else:
        runs[0], runs[5] = width, slices
    for addresses, array in zip(runs[1:], state):
        addresses[:] = address(array) + starts * array.itemsize
    return runs


def _pieces(written: Sequence[Array], read: Sequence[Array]) -> Iterator[tuple[int, list[int]]]:
    """The length and addresses of matching contiguous pieces of arrays that have one shape."""
    operands = [array.view(f"u{array.itemsize}") for array in (*written, *read)]
    access: Any = [["readwrite", "contig"]] * len(written) + [["readonly", "contig"]] * len(read)
    flags: Any = ["external_loop", "buffered", "grow_inner", "zerosize_ok"]
    with np.nditer(operands, flags, access, buffersize=loops.CHUNK) as pieces:
        for _ in pieces:
            yield len(pieces[0]), [address(pieces[i]) for i in range(len(operands))]


def _update_strided(
    form: Form, k: Coefficients, state: Sequence[Array], g: Array | None, scale: Number, team: Team | None
) -> None:
    dtype = dtype_name(state[0].dtype)
    kernel = loops.update(dtype, dtype if g is None else dtype_name(g.dtype), form)
    for length, addresses in _pieces(state, [] if g is None else [g]):
        w, m, v, *vhat = addresses[: len(state)]
        words = column((length, w, m, v, *(vhat or [0]), addresses[-1]))
        Sweep(team).add(kernel, k, 1, length, words, np.full(1, scale, np.float64)).run()


def flat_squares(dtype: str, lengths: Sequence[int], gradients: Column, settings: Settings, team: Team) -> Array:
    """The sum of squares of each gradient, after clipvalue."""
    places = np.cumsum([0, *(length // loops.CHUNK + 2 for length in lengths)])
    partial_sums = np.zeros(places[-1])
    kernel = loops.squares(dtype, Form(clamps=settings.clipvalue is not None))
    k = Coefficients(limit=settings.clipvalue or math.inf)
    results = address(partial_sums) + 8 * places[:-1]
    Sweep(team).add(kernel, k, len(lengths), sum(lengths), column(lengths), gradients, results).run()
    return np.add.reduceat(partial_sums, places[:-1])


def strided_squares(gradient: Array, settings: Settings, team: Team) -> Array:
    gradient, total = as_reals(gradient), np.zeros(1)
    for length, addresses in _pieces([], [gradient]):
        total += flat_squares(dtype_name(gradient.dtype), [length], column(addresses), settings, team)
    return total
