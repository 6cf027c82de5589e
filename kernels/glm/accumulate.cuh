// One pass of IRLS over a segment: each row's working values are computed as it is loaded, and accumulated.
//
// A lane takes a whole row, so that its link and family are evaluated once. Up to HELD_COLUMNS columns, the lane sums
// that row's products in its own registers. Beyond, a warp's rows are gathered in a tile for the tensor cores.
#include "common/tensor.cuh"
#include "glm/working_row.cuh"

constexpr bool TILED = P > HELD_COLUMNS;

// Rows are an odd number of doubles apart, so that lanes which each walk their own use different banks.
struct RowTile {
    static constexpr int WIDTH = TILED ? (ceil_div(P, 8) * 8) | 1 : 1, HEIGHT = TILED ? 32 : 1;
    Real x[HEIGHT][WIDTH], in_basis[PRECONDITIONED ? HEIGHT : 1][PRECONDITIONED ? WIDTH : 1];  // X, and X R^-1
    Real weight[HEIGHT], score[HEIGHT];
};

template <int PHASE>
struct RowPass : WorkingRows<PHASE> {
    using Sums = typename PhaseOf<PHASE>::Sums;
    using WorkingRows<PHASE>::iterate;
    using WorkingRows<PHASE>::add_score;

    // Adds row x to the totals, and returns its working values.
    __device__ __forceinline__ Sums work(const Real* x, Real* q, const Response& response, const IrlsState& model) {
        const Sums sums = PhaseOf<PHASE>::row(this->observe(x, q, response), model);
        this->add_to_totals(sums);
        return sums;
    }

    template <class Team>
    __device__ void sum_in_registers(const Segment& segment, Accumulator& accumulator, bool stores) {
        constexpr int RUN = P % 2 ? 1 : 2;
        Real information[P][P] = {}, with_one[P] = {}, next_x[P];
        TwoDoubleSum score[P] = {};
        Response next;
        const auto fetch = [&](int i) {
            if (i >= segment.length) return;
#pragma unroll
            for (int j = 0; j < P; j += RUN) {
                if constexpr (INTERCEPT_ONLY) next_x[j] = 1;
                else segment.load_run<RUN>(next_x + j, i, j);
            }
            next.load(segment, i);
        };
        const IrlsState model = iterate.state;
        fetch(Team::lane());
        for (int i = Team::lane(); i < segment.length; i += Team::SIZE) {
            Real x[P], in_basis[P];
#pragma unroll
            for (int j = 0; j < P; ++j) x[j] = next_x[j];
            const Response response = next;
            fetch(i + Team::SIZE);  // prefetches the next row
            if ((WEIGHTED || OMIT) && !response.counts(x)) continue;
            const Sums row = work(x, in_basis, response, model);
            const Real* q = PRECONDITIONED ? in_basis : x;
#pragma unroll
            for (int j = 0; j < P; ++j) {
                add_score(score[j], x[j], row.score);
                const Real weighted = row.weight * q[j];
                if constexpr (PHASE == START) with_one[j] += weighted;
#pragma unroll
                for (int k = 0; k < P; ++k)
                    if (k >= j) information[j][k] += weighted * q[k];
            }
        }
        const bool writes = stores && Team::lane() == 0;
        Real* G = accumulator.triangle.entries;
#pragma unroll
        for (int j = 0; j < P; ++j) {
#pragma unroll
            for (int k = 0; k < P; ++k) {
                if (k < j) continue;
                const Real total = Team::sum(information[j][k]);
                if (writes) G[row_start(Q, j) + k] = total;
            }
            const Pair total =
                PRECONDITIONED ? score[j].template total<1, Team::SIZE>(0) : Pair{Team::sum(score[j].hi), 0};
            const Real ones = PHASE == START ? Team::sum(with_one[j]) : 0;
            if (writes) G[row_start(Q, j) + P] = total.hi, accumulator.low[j] = total.lo;
            if (writes) G[row_start(Q, j) + P + 1] = ones;
        }
    }

    // For a narrow model the sums stay in registers to the end. For a wide one they are added to `accumulator` after
    // each tile.
    __device__ void sum_through_tile(const Segment& segment, Accumulator& accumulator, RowTile& tile, bool stores) {
        constexpr int SLOTS = ceil_div(P, 8), HELD = NARROW ? SLOTS : 1;
        const int lane = BlockTeam::lane(), r = BlockTeam::row(), c = BlockTeam::column();
        Real information[HELD][HELD][2] = {}, with_one[HELD] = {};
        TwoDoubleSum score[HELD] = {};
        Real* G = accumulator.triangle.entries;
        const auto flush_block = [&](int m, int k, Real (&sum)[2]) {
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const int i = 8 * m + c, j = 8 * k + 2 * r + half;
                if (stores && i <= j && j < P) G[row_start(Q, i) + j] += sum[half];
                sum[half] = 0;
            }
        };
        const auto flush_columns = [&](int m, TwoDoubleSum& sum, Real& ones) {
            const int j = 8 * m + c;
            const bool writes = stores && r == 0 && j < P;
            if (writes) sum.add(G[row_start(Q, j) + P]), sum.lo += accumulator.low[j];
            const Pair total = sum.template total<1, 4>(0);
            ones = PHASE == START ? BlockTeam::sum_rows(ones) : 0;
            if (writes) G[row_start(Q, j) + P] = total.hi, accumulator.low[j] = total.lo;
            if (writes) G[row_start(Q, j) + P + 1] += ones;
            sum.start(0), ones = 0;
        };
        BlockTeam::clear(tile);
        const IrlsState model = iterate.state;
        for (int first = 0; first < segment.length; first += 32) {
            __syncwarp();
            Response response;
            const bool inside = first + lane < segment.length;
            if (inside) response.load(segment, first + lane);
#pragma unroll (NARROW ? P : 8)
            for (int at = lane; at < 32 * P; at += 32) {
                const int i = at / P, j = at % P;
                tile.x[i][j] = first + i < segment.length ? segment.entry(first + i, j) : 0;
            }
            __syncwarp();
            Real* x = tile.x[lane];
            Real* q = PRECONDITIONED ? &tile.in_basis[lane][0] : x;
            tile.weight[lane] = tile.score[lane] = 0;
            if (inside && response.counts(x)) {
                const Sums row = work(x, q, response, model);
                tile.weight[lane] = row.weight, tile.score[lane] = row.score;
            } else {
                for (int j = 0; j < P; ++j) x[j] = q[j] = 0;
            }
            __syncwarp();
            // A lane's rows of the products are 4 apart in the tile, which spreads a half-warp over all the banks.
            const auto row_of = [&](int t) { return t / 4 * 16 + 4 * r + t % 4; };
            const auto basis = [&](int t, int m) {
                return (PRECONDITIONED ? &tile.in_basis[row_of(t)][0] : &tile.x[row_of(t)][0])[8 * m + c];
            };
#pragma unroll UNROLL
            for (int m = 0; m < SLOTS; ++m) {
                const int held_m = NARROW ? m : 0;
                Real weighted[8];
#pragma unroll
                for (int t = 0; t < 8; ++t) {
                    weighted[t] = tile.weight[row_of(t)] * basis(t, m);
                    add_score(score[held_m], tile.x[row_of(t)][8 * m + c], tile.score[row_of(t)]);
                    if constexpr (PHASE == START) with_one[held_m] += weighted[t];
                }
#pragma unroll UNROLL
                for (int k = NARROW ? 0 : m; k < SLOTS; ++k) {
                    if (k < m) continue;
#pragma unroll
                    for (int t = 0; t < 8; ++t)
                        add_block_product(information[held_m][NARROW ? k : 0], weighted[t], basis(t, k));
                    if constexpr (!NARROW) flush_block(m, k, information[0][0]);
                }
                if constexpr (!NARROW) flush_columns(m, score[0], with_one[0]);
            }
        }
#pragma unroll
        for (int m = 0; NARROW && m < HELD; ++m) {
            flush_columns(m, score[m], with_one[m]);
#pragma unroll
            for (int k = 0; k < HELD; ++k)
                if (k >= m) flush_block(m, k, information[m][k]);
        }
    }

    // The team is at most a warp, and a whole one if TILED. All of it calls, and may read `accumulator` on return.
    template <class Team>
    __device__ void sum(const Segment& segment, Accumulator& accumulator, RowTile& tile, bool stores) {
        if (stores) Team::clear(accumulator);
        Team::sync();
        if constexpr (TILED) sum_through_tile(segment, accumulator, tile, stores);
        else sum_in_registers<Team>(segment, accumulator, stores);
        this->template store_totals<Team>(accumulator, stores);
    }
};
