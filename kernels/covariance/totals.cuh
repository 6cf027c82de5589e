// Turns the rows' score vectors into the totals whose outer products make a meat for dependent errors: that of each
// cluster, or with a RING, each moving total of lags + 1 rows. _covariance/totals.py describes the totals that are open.
#include "covariance/scores.cuh"

struct Dependence {
    const long long* clusters;  // each row's, if there is no RING. The rows of a cluster are read one after another
    long long reach;            // the totals that are open at each end of a segment: the lags, or 1 for clusters
    double* open;               // for each job: start, stop, the heads, the tails and a spare. Null if jobs are whole
};

// A team's scratch. A total has P entries, and then the number of its rows that were used, if it is a cluster's.
struct TotalsScratch {
    Real running[P], ring[RING + !RING][P];
};

// Each lane sums its own columns, and every lane keeps the same copy of the other members.
template <class Team>
struct Totals {
    static constexpr int T = TILE_ROWS;
    const Dependence& dependence;
    const Segment& segment;
    TotalsScratch& sums;
    const Job<Team>& job;
    Index first_place;
    Real cluster = 0, members = 0;  // of the running total
    Real clusters = 0;              // that are complete, and have a row that was used
    Flag has_closed = false;

    __device__ Totals(const Dependence& dependence, const Segment& segment, TotalsScratch& sums, const Job<Team>& job,
                      Index part)
        : dependence(dependence), segment(segment), sums(sums), job(job) {
        const Rows& rows = segment.rows;
        first_place = (RAGGED ? rows.place(rows.begin, segment.model) : 0) + part * rows.segment_rows;
        for (int j = Team::lane(); j < P; j += Team::SIZE) sums.running[j] = 0;
        if (!RING) cluster = cluster_of(0);
        put_bound(0, cluster);
    }

    // Replaces the tile's z by the totals that its rows end, and gives each the factor 1 if it is complete, and else 0.
    // A tile past the segment's rows, for which `has_rows` is false, only ends totals. The whole team calls.
    __device__ __forceinline__ void take(ScoreTile<Team>& scores, int first, bool has_rows, Real (&factor)[T]) {
        const int reach = dependence.reach;
        Flag ends[T], is_head[T];
        Real sizes[T];
#pragma unroll
        for (int t = 0; t < T; ++t) {
            const int i = first + t;
            if constexpr (RING > 0) {
                ends[t] = i - reach < segment.length, is_head[t] = i < reach, sizes[t] = 0;
            } else {
                const Real next = cluster_of(i);
                ends[t] = next != cluster || i == segment.length, is_head[t] = !has_closed, sizes[t] = members;
                cluster = next, has_closed |= ends[t];
                members = (ends[t] ? 0 : members) + (has_rows ? scores.used[t] : 0);
            }
        }
        for (int j = Team::lane(); j < P; j += Team::SIZE) {
            Real running = sums.running[j];
#pragma unroll
            for (int t = 0; t < T; ++t) {
                const Real term = has_rows ? scores.score[t] * scores.z[t][j] : 0;
                if constexpr (RING > 0) {
                    const int i = first + t;
                    running += i > reach ? term - sums.ring[(i - reach - 1) & (RING - 1)][j] : term;
                    sums.ring[i & (RING - 1)][j] = term, scores.z[t][j] = running;
                } else {
                    scores.z[t][j] = running, running = ends[t] ? term : running + term;
                }
            }
            sums.running[j] = running;
        }
#pragma unroll
        for (int t = 0; t < T; ++t) {
            const Flag is_tail = first + t >= segment.length;
            const Flag is_open = dependence.open ? ends[t] && (is_head[t] || is_tail) : false;
            const Index tail = first + t + reach - segment.length, head = RING ? first + t : 0;
            if (any(is_open)) put_open(is_open ? (is_tail ? tail : head) : Index(2 * reach), scores.z[t], sizes[t]);
            factor[t] = one_if(ends[t] && !is_open), clusters += factor[t] * one_if(sizes[t] > 0);
        }
        Team::sync();
    }

    __device__ void finish() const { put_bound(1, RING ? real(segment.length) : cluster); }

  private:
    // That of row i of the segment, or of its last row if it has fewer. It is 0 if the segment is empty.
    __device__ __forceinline__ Real cluster_of(int i) const {
        const Rows& rows = segment.rows;
        if (!any(segment.length > 0)) return 0;
        const Index place = segment.length > 0 ? first_place + min(segment.length - 1, Whole(i)) : Index(0);
        const bool is_common = PACK > 1 && !RAGGED && rows.segments == 1;
        if (is_common) return dependence.clusters[ORDERED ? rows.order[nth(place, 0)] : nth(place, 0)];
        const Index own = whole_at(dependence.clusters, ORDERED ? whole_at(rows.order, place) : place);
        return segment.length > 0 ? real(own) : 0;
    }

    __device__ Index record() const { return job.index * (2 + (2 * dependence.reach + 1) * (P + 1)); }

    __device__ void put_bound(int which, Real time) const {
        if (dependence.open && job.stores && Team::lane() == 0) Doubles(dependence.open, record()).put(which, time);
    }

    __device__ __noinline__ void put_open(Index slot, const Real* total, Real size) const {
        const Doubles out(dependence.open, record() + 2 + slot * (P + 1));
        for (int j = Team::lane(); job.stores && j <= P; j += Team::SIZE) out.put(j, j < P ? total[j] : size);
    }
};
