"""Wall-clock timing of a call that is already warm."""

import statistics
import time

MIN_REPEATS = 5
MIN_SECONDS = 0.1  # tiny calls repeat until they have taken this long
MAX_SECONDS = 1.0  # slow calls stop repeating after this long


def _wait_until_idle():
    """BLAS's and OpenMP's threads spin on after their work, and would take cores from whoever is timed next."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.001:
            return


def median_time(call, synchronize):
    """Return the median seconds of `call`, and the number of CPU threads it kept busy on average."""
    times, total = [], 0.0
    synchronize()
    _wait_until_idle()
    cpu_start = time.process_time()
    while total < MAX_SECONDS and (len(times) < MIN_REPEATS or total < MIN_SECONDS):
        start = time.perf_counter()
        call()
        synchronize()
        times.append(time.perf_counter() - start)
        total += times[-1]
    return statistics.median(times), (time.process_time() - cpu_start) / total
