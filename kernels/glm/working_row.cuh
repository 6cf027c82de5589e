// The working values of a row in IRLS, and their totals over a pass.
#include "least_squares/rows.cuh"
#include "common/compensated.cuh"
#include "glm/irls.cuh"

struct Response {
    Real y, prior, offset;
    Flag omitted;

    __device__ void load(const Segment& segment, int i) {
        y = segment.response(i), prior = segment.weight(i), offset = segment.known(i);
        omitted = OMIT && (y != y || prior != prior || offset != offset);
        for (int j = 0; j < MASK_COLUMNS; ++j) omitted |= isnan(segment.entry(i, j));
    }

    // Whether the row is in the fit: not omitted, and of nonzero weight.
    __device__ Flag counts(const Real* x) const {
        Flag missing = omitted;
#pragma unroll UNROLL
        for (int j = 0; OMIT && j < P; ++j) missing |= x[j] != x[j];
        return !missing && prior != 0;
    }
};

template <int PHASE>
struct WorkingRows {
    using Sums = typename PhaseOf<PHASE>::Sums;
    const Iterate& iterate;
    const Factor& factor;
    Real totals[Fields<Sums>::COUNT] = {};

    // The products of row x with the model's vectors. If PRECONDITIONED, also sets q = x R^-1.
    __device__ __forceinline__ Observation observe(const Real* x, Real* q, const Response& response) const {
        Observation row = {response.y, response.prior, response.offset};
        if constexpr (PHASE == START || !PRECONDITIONED) {
#pragma unroll UNROLL
            for (int j = 0; j < P; ++j) row.linear += x[j] * (PHASE == START ? 0 : iterate.point[j]);
        } else {
            TwoDoubleSum linear = {0, 0};
#pragma unroll UNROLL
            for (int j = 0; j < P; ++j) {
                linear.add_product(x[j], iterate.point[j]);
                linear.add_small_product(x[j], iterate.point_low[j]);
                row.change += x[j] * iterate.step[j], row.eta_bound += fabs(x[j]) * factor.unscaled_stderr[j];
            }
            row.linear = linear.hi + linear.lo;
        }
        if constexpr (PRECONDITIONED || (FIRTH && PHASE == STEP)) {
            // Unless the loops are unrolled, finding an entry of the packed triangle costs more than using it.
            constexpr bool SMALL = P <= (ON_HOST ? 16 : HELD_COLUMNS);
            constexpr int PANEL_WIDTH = SMALL ? P : 1, PANEL_HEIGHT = SMALL ? P : 4;
#pragma unroll PANEL_WIDTH
            for (int j = 0; j < P; ++j) {
                Real entry = 0;
#pragma unroll PANEL_HEIGHT
                for (int i = 0; i <= j; ++i) entry += x[i] * factor.inverse[row_start(P, i) + j];
                if constexpr (PRECONDITIONED) q[j] = entry;
                row.eta_variance += entry * entry;
            }
        }
        return row;
    }

    __device__ __forceinline__ void add_to_totals(const Sums& sums, Flag counts = true) {
        const auto fields = Fields<Sums>::of(sums);
        constexpr int FIELDS = Fields<Sums>::COUNT;
#pragma unroll FIELDS
        for (int k = 2; k < FIELDS; ++k)
            if (PhaseOf<PHASE>::USED >> k & 1) set(counts, totals[k], totals[k] + fields.at[k]);
    }

    __device__ static void add_score(TwoDoubleSum& sum, Real x, Real score) {
        if constexpr (PRECONDITIONED) sum.add_product(x, score);
        else sum.hi += x * score;
    }

    template <class Team>
    __device__ void store_totals(Accumulator& accumulator, bool stores) const {
        constexpr int FIELDS = Fields<Sums>::COUNT;
#pragma unroll FIELDS
        for (int k = 2; k < FIELDS; ++k) {
            if (!(PhaseOf<PHASE>::USED >> k & 1)) continue;
            const Real total = Team::sum(totals[k]);
            if (stores && Team::lane() == 0) accumulator.totals[k] = total;
        }
        Team::sync();
    }
};
