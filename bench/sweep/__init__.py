"""Every public call through every interface, on seeded random shapes, ranked by the ratio to the best peer.

Each module named in `CALLS` has ``cells(plan)``, which yields a `bench.case.Job` for each cell. A cell has one call of
ours, and uses only the public interface, so that it can time any version.
"""

CALLS = ("lstsq", "linalg", "glm", "layouts", "frames", "splines", "minimise")
