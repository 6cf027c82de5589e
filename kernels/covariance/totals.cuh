// Turns the rows' score vectors into the totals whose outer products make a meat for dependent errors: that of each
// cluster, or with a RING, each moving total of lags + 1 rows. _covariance/totals.py describes the totals that are open.
#include "covariance/scores.cuh"
#include "covariance/outer_products.cuh"

struct Dependence {
    const long long* clusters;  // each row's, if there is no RING. The rows of a cluster are read one after another
    long long reach;            // the totals that are open at each end of a segment: the lags, or 1 for clusters
    double* open;               // for each job: start, stop, the heads, the tails and a spare. Null if jobs are whole
};

// A team's scratch. The ring holds the latest rows' terms of a moving total, or else one cluster's total.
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

    // Adds to the meat M the complete totals that the tile from row `first` on ends. A tile past the segment's rows, for
    // which `has_rows` is false, only ends totals. The whole team calls.
    __device__ __forceinline__ void add(ScoreTile<Team>& scores, int first, bool has_rows, Real* M) {
        if (has_rows) scores.template take<(RING > 0)>(segment, first, 0);
        else Team::sync();
        if constexpr (RING > 0) add_moving(scores, first, has_rows, M);
        else add_clusters(scores, first, has_rows, M);
    }

    __device__ void finish() const { put_bound(1, RING ? real(segment.length) : cluster); }

  private:
    __device__ __forceinline__ void add_moving(ScoreTile<Team>& scores, int first, bool has_rows, Real* M) {
        const int lags = dependence.reach;
        for (int j = Team::lane(); j < P; j += Team::SIZE) {
            Real running = sums.running[j];
#pragma unroll
            for (int t = 0; t < T; ++t) {
                const int i = first + t;
                const Real term = has_rows ? scores.score[t] * scores.z[t][j] : 0;
                running += i > lags ? term - sums.ring[(i - lags - 1) & (RING - 1)][j] : term;
                sums.ring[i & (RING - 1)][j] = term, scores.z[t][j] = running;
            }
            sums.running[j] = running;
        }
        Real factor[T];
#pragma unroll
        for (int t = 0; t < T; ++t) {
            const int i = first + t;
            factor[t] = one_if(close(i - lags < segment.length, Flag(i < lags), i, i, scores.z[t]));
        }
        Team::sync();
        add_outer_products<Team, P, Q>(M, scores.z, factor, segment);
    }

    // A cluster's total is summed from the rows of X, and only then turned into the basis of R.
    __device__ __forceinline__ void add_clusters(const ScoreTile<Team>& scores, int first, bool has_rows, Real* M) {
        auto& total = (Real(&)[1][P])sums.ring;
        for (int t = 0, i = first; t < T; ++t, ++i) {
            const Real next = cluster_of(i);
            const Flag ends = next != cluster || i == segment.length;
            if (Team::anyone(ends)) {
                Team::sync();
                for (int j = Team::lane(); j < P; j += Team::SIZE) {
                    Real sum = 0;
                    for (int k = 0; k <= scores.root.last_row(j); ++k) sum += sums.running[k] * scores.root.row(k)[j];
                    total[0][j] = sum;
                }
                const Real factor[] = {one_if(close(ends, !has_closed, 0, i, total[0]))};
                clusters += factor[0] * one_if(members > 0), has_closed |= ends, cluster = next;
                Team::sync();
                add_outer_products<Team, P, Q>(M, total, factor, segment);
                for (int j = Team::lane(); j < P; j += Team::SIZE) set(ends, sums.running[j], 0);
                set(ends, members, 0);
            }
            if (!has_rows) continue;
            segment.prefetch(ceil_div(P, 8));
            for (int j = Team::lane(); j < P; j += Team::SIZE) sums.running[j] += scores.score[t] * scores.z[t][j];
            members += scores.used[t];
        }
    }

    // Stores a total that `ends` at row i if it is open, as head number `head` or as a tail. Returns whether it is complete.
    __device__ __forceinline__ Flag close(Flag ends, Flag is_head, int head, int i, const Real* total) const {
        if (!dependence.open) return ends;
        const Flag is_tail = i >= segment.length, is_open = ends && (is_head || is_tail);
        const Index reach = dependence.reach;
        if (any(is_open)) put_open(is_open ? (is_tail ? i + reach - segment.length : Index(head)) : 2 * reach, total, members);
        return ends && !is_open;
    }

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
