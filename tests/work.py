"""Counts the work that a call does, so that tests of its growth need no clock."""

from gpuaurora._batch.rows import Rows


def watch_passes(backend, monkeypatch, ignoring=()):
    """A list that gains the `Rows` of each primitive that reads some, but those whose names hold one of these words."""
    run, passes = backend.engine.run, []

    def watched(launcher, twin, args, options):
        result = run(launcher, twin, args, options)
        if isinstance(args[0], Rows) and result is not False and not any(w in launcher.__name__ for w in ignoring):
            passes.append(args[0])
        return result

    monkeypatch.setattr(backend.engine, "run", watched)
    return passes
