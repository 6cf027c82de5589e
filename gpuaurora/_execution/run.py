"""Runs a plan: chooses the device, fits every batch chunk there, and assembles the fit."""

from gpuaurora._device.choice import choose, destination_of
from gpuaurora._device.threads import is_inside_worker
from gpuaurora._execution.estimability import Estimability
from gpuaurora._execution.host import run_on_host
from gpuaurora._execution.job import Job
from gpuaurora._execution.plan import FitType, Plan
from gpuaurora._execution.report import report_statuses
from gpuaurora._execution.stream import run_on_gpu
from gpuaurora._results.fields import RECORD
from gpuaurora._results.fit import Fit


def run(plan: Plan[FitType]) -> FitType:
    rows, over, options, facts = plan.rows, plan.over, plan.options, plan.facts
    destination = destination_of(plan.arrays())
    if over is not None:
        over.check(rows)
    backend = choose(options.device, destination, plan.workload())
    estimability = None
    if Estimability.is_needed(rows, over) and issubclass(plan.fit_type, Fit) and not (plan.is_final or plan.parameters):
        estimability = Estimability(rows, over, destination, plan.rank_tol)
    job = Job(plan, backend, destination, estimability, False if is_inside_worker() else options.progress)
    try:
        outcome, (rows, matching, quiet) = run_on_host(job) if backend.on_host else run_on_gpu(job)
    except KeyboardInterrupt as interrupt:
        # A notebook keeps the last traceback, whose frames would keep every buffer.
        raise interrupt.with_traceback(None) from None
    p = plan.parameters or rows.p
    if over is not None and over.last_term_only:
        outcome.own.pop(RECORD, None)  # the covariates' estimability
        p, facts = 1, facts | {"_covariates": p - 1}
    elif estimability is not None:
        facts = facts | estimability.fit_attributes(outcome)
    fit = plan.fit_type.assemble(outcome, rows.batch, p, backend.name, options.keep, _matching=matching, **facts)
    if outcome.flagged and options.on_status != "ignore":
        report_statuses(plan, destination, outcome.own["status"], rows.batch, quiet)
    return fit
