"""A plan whose device has been chosen: what the loops over batch chunks, on the host or a GPU, work from."""

from dataclasses import dataclass
from typing import Any

from gpuaurora._batch.outcome import Outcome
from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._device.deferred import in_memory
from gpuaurora._execution.chunk_size import ChunkSize, regression_chunk_size
from gpuaurora._execution.estimability import Estimability
from gpuaurora._execution.plan import FitChunk, Plan
from gpuaurora._execution.report import raise_on_nan
from gpuaurora._layouts.base import Arrangement, Layout
from gpuaurora._results.fields import Batch


@dataclass(slots=True)
class Job:
    plan: Plan
    backend: Backend  # which computes
    destination: Backend  # which holds the results
    estimability: Estimability | None
    progress: bool | None

    @property
    def rows(self) -> Rows:
        """The plan's rows, with any input that the check of estimability adds."""
        return self.plan.rows if self.estimability is None else self.estimability.rows

    @property
    def over(self) -> Layout | None:
        return self.plan.over

    def arrange(self, backend: Backend, rows: Rows) -> Arrangement:
        """The models that the layout makes of `rows`. Its sorting and its row ranges are computed on `backend`."""
        plan = self.plan
        if plan.over is None:
            return Arrangement(rows, Batch._matching)
        with backend.activate():
            arranged = plan.over.arrange(backend, self.destination, rows, plan.min_rows)
        assert plan.over.ragged or arranged.rows.height is None, "a layout of row ranges must be `ragged`"
        if plan.check_models is not None:
            plan.check_models(arranged.rows, arranged.rows.batch, arranged.rows.p)
        return arranged

    def chunk_size(self, rows: Rows) -> ChunkSize:
        plan = self.plan
        if plan.chunk_size is not None:
            return plan.chunk_size(self.backend, rows)
        sums_windows = plan.over is not None and plan.over.overlapping and plan.effort < 1
        return regression_chunk_size(
            self.backend, rows, plan.over, plan.options.keep is None, plan.projects, sums_windows
        )

    def prepare(self, rows: Rows) -> FitChunk:
        """Do the work that these models share. Returns a function that gives the final results of a batch chunk."""
        backend, estimability = self.backend, self.estimability
        fit = self.plan.prepare(backend, rows, self.plan.shares_design)
        if self.plan.is_final:
            return fit

        def fit_chunk(chunk: Rows) -> Outcome:
            chunk = chunk if self.plan.takes_deferred else in_memory(backend, chunk)
            if estimability is None:
                return self._apply_options(chunk, fit(chunk))
            return estimability.mask(backend, chunk, fit(chunk), self._apply_options)

        return fit_chunk

    def _apply_options(self, rows: Rows, outcome: Outcome, **facts: Any) -> Outcome:
        """Apply ``nan_policy="raise"`` and `keep` to a batch chunk, so that only the kept fields outlive it."""
        plan, keep = self.plan, self.plan.options.keep
        if plan.options.nan_policy == "raise" and outcome.flagged:
            raise_on_nan(self.backend, rows, outcome)
        if keep is None:
            return outcome
        p = plan.parameters or rows.p
        fit = plan.fit_type.assemble(outcome, (rows.count,), p, self.backend.name, None, **plan.facts, **facts)
        kept = fit._kept_arrays(keep)
        return Outcome(fit._last_term(kept) if plan.over and plan.over.last_term_only else kept, {}, outcome.flagged)
