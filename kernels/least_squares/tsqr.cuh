// Householder QR of [X | y | 1], one register tile at a time. Q is never stored, so any number of rows takes one read.
#include "least_squares/rows.cuh"
#include "common/packed.cuh"
#include "common/scratch.cuh"

// The Householder reflection that takes (diagonal, v) to (beta, 0), given `square` = v'v. It is I + scale u u', where u
// = (head, v).
struct Reflection {
    Real beta, head, scale;
    Flag skip;

    __device__ __forceinline__ Reflection(Real square, Real diagonal) {
        // A negligible v gives the identity, so padding with rows of zeros changes no bit of R.
        skip = square < NEGLIGIBLE_SQUARE;
        square += diagonal * diagonal;
        // A GPU is quick at reciprocal roots, and the CPU has none.
        const Real inverse_norm = rsqrt(skip ? 1 : square), norm = ON_HOST ? sqrt(square) : square * inverse_norm;
        beta = -copysign(norm, diagonal), head = diagonal - beta;
        scale = skip ? 0 : ON_HOST ? 1 / (beta * head) : -inverse_norm * __drcp_rn(skip ? 1 : fabs(head));
        beta = skip ? diagonal : beta;
    }
};

// Sequential TSQR: reflects [R; tile] into [R; 0], tile after tile. The last two columns are right-hand sides, of whose
// residuals on X only the norms are kept, on the diagonal.
template <class Team, int T>
struct TileQR {
    static constexpr int GC = Team::COLUMNS, SLOTS = ceil_div(Q, GC), FIRST_TAIL = P / GC;
    Real* R;
    Real tail[SLOTS - FIRST_TAIL] = {};

    __device__ explicit TileQR(Triangle& triangle) : R(triangle.entries) {
        Team::clear(triangle.entries);
        Team::sync();
    }

    // Updates R with the tile `a`, which is destroyed, and whose columns before `from` are zero. A team of one lane
    // calls `meanwhile` once for each column.
    template <class Meanwhile>
    __device__ void take(Real (&a)[T][SLOTS], int from, Meanwhile meanwhile) {
        if constexpr (Team::ALONE) reflect_alone(a, from, meanwhile);
#pragma unroll
        for (int slot = 0; !Team::ALONE && slot < ceil_div(P, GC); ++slot) {
#pragma unroll 1
            for (int owner = 0; owner < GC && slot * GC + owner < P; ++owner)
                if (slot * GC + owner >= from) reflect(a, slot, owner);
        }
#pragma unroll
        for (int m = FIRST_TAIL; m < SLOTS; ++m) {
#pragma unroll
            for (int t = 0; t < T; ++t) tail[m - FIRST_TAIL] += a[t][m] * a[t][m];
        }
        Team::sync();
    }

    __device__ void finish() {
#pragma unroll
        for (int m = FIRST_TAIL; m < SLOTS; ++m) {
            const int j = m * GC + Team::column();
            const Real square = Team::sum_rows(tail[m - FIRST_TAIL]);
            if (Team::row() == 0 && j >= P && j < Q) R[row_start(Q, j) + j] = sqrt(square);
        }
    }

  private:
    // Gives every lane its rows of column k, which the lanes of column `owner` hold in `slot`.
    __device__ __forceinline__ static void share(Real (&v)[T], const Real (&a)[T][SLOTS], int slot, int owner) {
        if constexpr (Team::BLOCK) {
            // Two buffers in turn, so that one barrier a column is enough.
            __shared__ __align__(16) Real buffer[2][T];
            if (Team::column() == owner) {
#pragma unroll
                for (int t = 0; t < T; ++t) buffer[owner % 2][t] = a[t][slot];
            }
            __syncthreads();
#pragma unroll
            for (int t = 0; t < T; ++t) v[t] = buffer[owner % 2][t];
        } else {
#pragma unroll
            for (int t = 0; t < T; ++t) v[t] = GC > 1 ? __shfl_sync(WHOLE_WARP, a[t][slot], owner, GC) : a[t][slot];
        }
    }

    // Loops over slots start at 0 and test `m >= slot`: other forms send `a` to local memory on some compilers.
    __device__ __forceinline__ void reflect(Real (&a)[T][SLOTS], int slot, int owner) {
        const int k = slot * GC + owner, c = Team::column();
        Real* row = R + row_start(Q, k);
        const Real diagonal = row[k];
        Real v[T], dot[SLOTS], old[SLOTS];
#pragma unroll
        for (int m = 0; m < SLOTS; ++m)
            if (m >= slot) old[m] = m * GC + c > k && m * GC + c < Q ? row[m * GC + c] : 0;
        share(v, a, slot, owner);
        if (Team::BLOCK && (SLOTS - 1) * GC + (c | 31) < k) return;  // this warp's columns are finished
#pragma unroll
        for (int m = 0; m < SLOTS; ++m) {
            if (m < slot) continue;
            dot[m] = 0;
#pragma unroll
            for (int t = 0; t < T; ++t) dot[m] += v[t] * a[t][m];
            dot[m] = Team::sum_rows(dot[m]);
        }
        Real square = 0;
        if constexpr (Team::BLOCK) {
#pragma unroll
            for (int t = 0; t < T; ++t) square += v[t] * v[t];
        } else {
            square = GC > 1 ? __shfl_sync(WHOLE_WARP, dot[slot], owner, GC) : dot[slot];
            __syncwarp();  // every lane has read the row that is about to change
        }
        const Reflection h(square, diagonal);
#pragma unroll
        for (int m = 0; m < SLOTS; ++m) {
            if (m < slot) continue;
            const int j = m * GC + c;
            const Real s = (h.head * old[m] + dot[m]) * h.scale;
            if (Team::row() == 0 && j >= k && j < Q) row[j] = j > k ? old[m] + s * h.head : h.beta;
            if (GC == 1 && m == slot) continue;
#pragma unroll
            for (int t = 0; t < T; ++t) a[t][m] += s * v[t];
        }
    }

    // The reflections for a team of one lane, ordered to hide latency. Each column is updated while it is in registers,
    // and reflection k + 1 is formed as soon as column k + 1 is ready.
    template <class Meanwhile>
    __device__ __forceinline__ void reflect_alone(Real (&a)[T][SLOTS], int from, Meanwhile meanwhile) {
        Real* __restrict__ entries = R;
        const auto reflection = [&](int k) {
            Real parts[4] = {};
#pragma unroll
            for (int t = 0; t < T; ++t) parts[t % 4] += a[t][k] * a[t][k];
            return Reflection((parts[0] + parts[1]) + (parts[2] + parts[3]), entries[row_start(Q, k) + k]);
        };
        Reflection next = reflection(min(from, P));
#pragma unroll
        for (int k = from; k < P; ++k) {
            const Reflection h = next;
            Real *row = entries + row_start(Q, k), v[T];
            share(v, a, k, 0);
            const auto reflect_column = [&](int j) __attribute__((always_inline)) {
                Real parts[2] = {h.head * row[j], Real(0)}, column[T];
#pragma unroll
                for (int t = 0; t < T; ++t) column[t] = a[t][j], parts[t % 2] += v[t] * column[t];
                const Real s = (parts[0] + parts[1]) * h.scale;
                row[j] += s * h.head;
#pragma unroll
                for (int t = 0; t < T; ++t) a[t][j] = column[t] + s * v[t];
            };
            row[k] = h.beta;
            reflect_column(k + 1);
            next = reflection(k + 1);
            meanwhile();
            if (PACK == 1 && all(h.skip)) continue;  // common with the sparse dummy columns of a categorical term
            IN_VECTORS
            for (int j = k + 2; j < Q; ++j) reflect_column(j);
        }
    }
};

// The R factor of the segment's weighted rows. The whole team calls, and may read `triangle` on return.
template <class Team, int T>
__device__ void tsqr_rows(const Segment& segment, Triangle& triangle) {
    TileQR<Team, T> qr(triangle);
    Tile<Team, T, Q, Team::COLUMNS == 1 && P % 2 == 0 ? 2 : 1> tile;
    Tally tally;
    for (int first = 0, end = segment.longest(); first < end; first += tile.HEIGHT) {
        tile.load(segment, first);
        tally.add(tile);
        tile.weigh();
        qr.take(tile.x, 0, [&] { segment.prefetch(T / 8); });
    }
    qr.finish();
    tally.store<Team>(triangle, true);
    Team::sync();
}

// Calls `fill` on a Triangle in shared memory and copies that to `result`; or, if it does not fit, on `result` itself.
// Only a team that is a whole block may do that, as a smaller one may be repeating its neighbour's job.
template <class Team, class Result, class Fill>
__device__ void build(Result&& result, bool stores, double* shared, Fill fill) {
    static_assert(IN_SHARED || Team::BLOCK, "an idle team would write its neighbour's result");
    if constexpr (IN_SHARED) {
        Triangle& triangle = scratch<Team, Triangle>(shared);
        fill(triangle);
        if (stores) Team::copy(result, triangle);
    } else {
        fill(result);
    }
}
