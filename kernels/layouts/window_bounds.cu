// The span of places that each row's window covers, once the rows are sorted by series and time. A thread takes RUN
// consecutive places: it bisects for the first, and the later ones only move forward.
#include "common/team.cuh"

// The first of `low` up to `high` for which `holds`, or `high`.
template <class Test>
__device__ long long first_where(long long low, long long high, Test holds) {
    while (low < high) {
        const long long middle = (low + high) / 2;
        if (holds(middle)) high = middle;
        else low = middle + 1;
    }
    return low;
}

// A window holds the rows whose age is at most `oldest`: in `times`, or without them in places.
extern "C" __global__ void __launch_bounds__(THREADS)
    window_bounds(long long n, const long long* order, const long long* bounds, long long series, const long long* times,
                  long long oldest, long long* begins, long long* ends) {
    const long long first = Team<1, 1>::in_grid(blockIdx.x) * RUN;
    if (first >= n) return;
    const auto row = [&](long long place) { return order ? order[place] : place; };
    const auto time = [&](long long place) { return times ? times[row(place)] : place; };
    long long next = first_where(0, series + 1, [&](long long k) { return bounds[k] > first; }), begin = -1;
    for (long long place = first; place < first + RUN && place < n; ++place) {
        while (place > first && next <= series && bounds[next] <= place) begin = bounds[next++];
        const bool in_series = next > 0 && next <= series;
        if (in_series) {
            const long long now = time(place);
            const auto is_recent = [&](long long other) { return now - time(other) <= oldest; };
            if (begin < 0) begin = first_where(bounds[next - 1], place, is_recent);
            else while (!is_recent(begin)) ++begin;
        }
        begins[row(place)] = in_series ? begin : place + 1, ends[row(place)] = place + 1;
    }
}
