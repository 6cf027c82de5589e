"""Check and time gpuaurora beside what a user would pick instead. Run ``python -m bench --help``.

`catalogue` holds the cases, `peers` the other ways to their answers, and `reference` the answers themselves.
`run` checks and times a case, and `report` tabulates the results. `sweep`, `growth`, `calibration` and `chart` are
commands of their own.
"""
