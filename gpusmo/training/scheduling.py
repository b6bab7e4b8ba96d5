"""Run jobs where the user asked: on one device, on several, on joblib's workers or on Dask's."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import joblib
import numpy as np

from gpusmo.data.cluster import ClusterRows
from gpusmo.data.devices import FORMULA_WORK, backend_for, run_on
from gpusmo.data.inputs import row_bytes, row_width
from gpusmo.kernels.arrays import is_sparse, on_device
from gpusmo.kernels.host.threads import Crew
from gpusmo.kernels.problem import FORMULAS, Array
from gpusmo.kernels.protocol import Backend
from gpusmo.solver import Settings
from gpusmo.solver.memory import Budget
from gpusmo.training.calibration import FOLDS
from gpusmo.training.jobs import Job, Outcome, solve
from gpusmo.training.progress import FitBar, Gauge, fit_bar
from gpusmo.training.shard import RESIDENT_SHARE
from gpusmo.training.sharded import ShardedBackend
from gpusmo.training.stacking import stacked, stacks, unstacked
from gpusmo.training.threads import DeviceThreads, in_threads

# The most jobs that run side by side on the CPU.
_ABREAST = 4
# Jobs on the CPU are stacked up to this many positions × features, which spares the fixed costs of
# each round. With more, threads that each take a job are quicker.
_STACKED_VALUES = 3e6
# The features that a position's own upkeep counts as there.
_UPKEEP = 200
# Bytes of the budget for each entry of the copies of X that a stack of jobs makes.
_STACKED_BYTES = 64
# The share of the Gram matrix that a fit typically computes: with one problem, and with pairs.
_COMPUTED_SHARE, _SHARE_OF_PAIRS = 0.3, 0.1
# Multiply-adds of a dense product that take the CPU as long as one entry of a sparse row.
_ENTRY_WORK = 2.5


@dataclass(frozen=True)
class Engine:
    """The estimators' parameters that decide how a job runs, and never its answer."""

    settings: Settings
    devices: tuple[str, ...]
    n_jobs: int | None = None
    title: str | None = None  # of the progress bar; None for silence


class Piece(NamedTuple):
    """A range of one job's problems."""

    number: int  # the job's
    span: tuple[int, int]

    def solves(self, job: Job) -> tuple[int, int]:
        """How many problems the solver will see, and in about how many batches."""
        calibrated = job.classes is not None and job.classes.folds is not None
        problems = (self.span[1] - self.span[0]) * (1 + FOLDS * calibrated)
        return problems * len(job.path), (1 + calibrated) * len(job.path)


@dataclass(frozen=True)
class Share:
    """All that one worker does, with the data that it needs.

    Dask sends large arguments straight to a worker, and cannot send them again if it dies. Inside
    a Share, X is part of the task, which the scheduler keeps and can give to another worker.
    """

    pieces: list[Piece]
    jobs: dict[int, Job]
    X: Array
    settings: Settings
    devices: tuple[str, ...]  # several share the rows

    def run(self, bar: FitBar | None = None) -> dict[Piece, Outcome]:
        work = sum(_work(job, self.X) for job in self.jobs.values())
        if isinstance(self.X, ClusterRows):
            backend = ShardedBackend(self.X, self.devices, work)
            return self._solve(self.pieces, self.settings, bar, backend)
        if len(self.devices) > 1:
            backends = [backend_for(device, self.X, work) for device in self.devices]
            return self._solve_sharded(backends, bar)
        return run_on(self.devices[0], self.X, work, partial(self._run_or_stream, bar))

    def _run_or_stream(self, bar: FitBar | None, backend: Backend) -> dict[Piece, Outcome]:
        """Host data that leaves a GPU too little room is one shard, which streams through it."""
        if backend.name == "cpu" or not _can_shard(self.jobs.values(), self.X):
            return self._run_on(bar, backend)
        rows = max(len(job.rows) for job in self.jobs.values())
        with backend.activate():
            fits = rows * row_bytes(self.X, np.float32) <= RESIDENT_SHARE * backend.memory()
        if fits:
            with suppress(MemoryError):
                return self._run_on(bar, backend)
        return self._solve_sharded([backend], bar)

    def _solve_sharded(self, backends: list[Backend], bar: FitBar | None) -> dict[Piece, Outcome]:
        backend = ShardedBackend(DeviceThreads(backends), [each.name for each in backends], 0.0)
        return self._solve(self.pieces, self.settings, bar, backend)

    def _run_on(self, bar: FitBar | None, backend: Backend) -> dict[Piece, Outcome]:
        """Whole jobs go side by side: as one batch if small or on a GPU, else in threads."""
        jobs = self.jobs.values()
        whole = all(piece.span == (0, len(self.jobs[piece.number])) for piece in self.pieces)
        if len(jobs) == 1 or not whole or any(job.kernel.name not in FORMULAS for job in jobs):
            return self._solve(self.pieces, self.settings, bar, backend)
        with backend.activate():
            budget = Budget(backend, self.settings.cache_size)
        size = max(job.offsets[-1] for job in jobs) * (row_width(self.X) + _UPKEEP)
        # In a stack, one slow job would use up the others' time.
        if self.settings.max_time is None and (size <= _STACKED_VALUES or backend.name != "cpu"):
            return self._solve_stacked(budget, bar, backend)
        # The threads overlap each other's serial phases. Each job must fit whole in its part of the
        # budget, which does not depend on the number of threads, and so neither does the result.
        rows, parts, crew = max(len(job.rows) for job in jobs), min(_ABREAST, len(jobs)), Crew()
        if backend.name != "cpu" or 8 * rows * (rows + row_width(self.X)) > budget.total / parts:
            return self._solve(self.pieces, self.settings, bar, backend)
        settings, pieces = replace(self.settings, sharers=parts), iter(self.pieces)

        def drain() -> dict[Piece, Outcome]:
            with crew.joined():
                return self._solve(pieces, settings, bar, backend)

        finished = in_threads([drain] * min(parts, crew.size))
        return {piece: outcome for each in finished for piece, outcome in each.items()}

    def _solve(
        self, pieces: Iterable[Piece], settings: Settings, bar: FitBar | None, backend: Backend
    ) -> dict[Piece, Outcome]:
        return {
            piece: _solve(self.jobs[piece.number], piece, self.X, settings, bar, backend)
            for piece in pieces
        }

    def _solve_stacked(
        self, budget: Budget, bar: FitBar | None, backend: Backend
    ) -> dict[Piece, Outcome]:
        outcomes: dict[Piece, Outcome] = {}
        most_rows = budget.total / (_STACKED_BYTES * row_width(self.X))
        for numbers in stacks(self.jobs, most_rows, backend.costs.side_by_side):
            job = stacked(jobs := [self.jobs[number] for number in numbers])
            whole = Piece(numbers[0], (0, len(job)))
            outcome = _solve(job, whole, self.X, self.settings, bar, backend)
            for number, part in zip(numbers, unstacked(outcome, job, jobs), strict=True):
                outcomes[Piece(number, (0, len(self.jobs[number])))] = part
        return outcomes


def _solve(
    job: Job, piece: Piece, X: Array, settings: Settings, bar: FitBar | None, backend: Backend
) -> Outcome:
    if bar:
        gauge = Gauge(bar, piece, *piece.solves(job))
        settings = replace(settings, observer=gauge.observe, watcher=gauge.watch)
    outcome = solve(job, piece.span, X, settings, backend.anew())
    if bar:
        bar.advance(piece, piece.solves(job)[0])
    return outcome


def run(jobs: Sequence[Job], X: Array, engine: Engine) -> list[Outcome]:
    """Each job's outcome. Data that lies on a GPU or a cluster is used there, and nowhere else."""
    placed = on_device(X) or isinstance(X, ClusterRows)
    divisible = not placed and (len(jobs) > 1 or len(jobs[0]) > 1)
    workers = joblib.effective_n_jobs(engine.n_jobs) if divisible else 1
    shares = _deal(jobs, X, engine, max(workers, len(engine.devices)) if divisible else 1)
    if not divisible and len(engine.devices) > 1 and _can_shard(jobs, X):
        shares = [replace(shares[0], devices=engine.devices)]
    pieces = sorted(piece for share in shares for piece in share.pieces)
    total = sum(piece.solves(jobs[piece.number])[0] for piece in pieces)
    outcomes: dict[Piece, Outcome] = {}
    with fit_bar(engine.title, total, jobs[0].tol) if engine.title else nullcontext() as bar:
        if len(shares) == 1:
            outcomes = shares[0].run(bar)
        elif workers == 1:
            for finished in in_threads([partial(share.run, bar) for share in shares]):
                outcomes |= finished
        else:
            tasks = (joblib.delayed(Share.run)(share) for share in shares)
            for finished in joblib.Parallel(engine.n_jobs, batch_size=1)(tasks):
                outcomes |= finished
            if bar:  # other processes cannot reach it
                bar.advance(None, total)
    parts: list[list[Outcome]] = [[] for _ in jobs]
    for piece in pieces:
        parts[piece.number].append(outcomes[piece])
    return [Outcome.join(part) for part in parts]


def _can_shard(jobs: Iterable[Job], X: Array) -> bool:
    formulas = all(job.kernel.name in FORMULAS and job.gammas is None for job in jobs)
    return formulas and not on_device(X)


def _work(job: Job, X: Array) -> float:
    """Roughly, the multiply-adds that the CPU would need."""
    rows, width = len(job.rows), row_width(X)
    if isinstance(X, np.ndarray) and job.kernel.name in FORMULAS:
        width = min(width, _ENTRY_WORK * np.count_nonzero(X[:: len(X) // 8 + 1]) / min(8, len(X)))
    share = _COMPUTED_SHARE if len(job.layout[1]) == 1 else _SHARE_OF_PAIRS
    # Folds and values of C share most of their kernel values.
    repeats = (len(job.weights) * len(job.path)) ** 0.5
    return share * rows**2 * (width * (_ENTRY_WORK if is_sparse(X) else 1) + FORMULA_WORK) * repeats


def _deal(jobs: Sequence[Job], X: Array, engine: Engine, hands: int) -> list[Share]:
    """At most one share a worker, so that X reaches each once. Jobs are cut only if too few."""
    cuts = -(-hands // len(jobs))
    pieces = [Piece(number, span) for number, job in enumerate(jobs) for span in _spans(job, cuts)]
    shares = []
    for hand in range(min(hands, len(pieces))):
        own = pieces[hand::hands]
        needed = {piece.number: jobs[piece.number] for piece in own}
        device = engine.devices[hand % len(engine.devices)]
        shares.append(Share(own, needed, X, engine.settings, (device,)))
    return shares


def _spans(job: Job, cuts: int) -> list[tuple[int, int]]:
    """Ranges of problems with about as many positions each."""
    if cuts == 1:
        return [(0, len(job))]
    edges = job.offsets.searchsorted(np.linspace(0, job.offsets[-1], cuts + 1))
    return list(pairwise(np.unique(edges).tolist()))
