// Householder QR of [X | y | 1], one register tile at a time. Q is never stored, so any number of rows takes one read.
#include "rows.cuh"
#include "packed.cuh"
#include "scratch.cuh"

// Reflects [R; tile] into [R; 0], tile after tile. The last two columns are right-hand sides: of what X leaves of
// them, only the norms are kept, on the diagonal.
template <class Team, int T>
struct Folder {
    static constexpr int GC = Team::COLUMNS, SLOTS = ceil_div(Q, GC), FIRST_TAIL = P / GC;
    double* R;
    double tail[SLOTS - FIRST_TAIL] = {};

    __device__ explicit Folder(Triangle& triangle) : R(triangle.entries) {
        Team::clear(triangle.entries);
        Team::sync();
    }

    // Destroys `a`. The tile's columns before `from` are known to be zero.
    __device__ void take(double (&a)[T][SLOTS], int from = 0) {
#pragma unroll
        for (int slot = 0; slot < ceil_div(P, GC); ++slot) {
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
            const double square = Team::sum_rows(tail[m - FIRST_TAIL]);
            if (Team::row() == 0 && j >= P && j < Q) R[row_start(Q, j) + j] = sqrt(square);
        }
    }

  private:
    // Gives every lane its rows of column k, which the lanes of column `owner` hold in `slot`.
    __device__ __forceinline__ static void share(double (&v)[T], const double (&a)[T][SLOTS], int slot, int owner) {
        if constexpr (Team::BLOCK) {
            // Two buffers in turn, so that one barrier a column is enough.
            __shared__ __align__(16) double buffer[2][T];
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
    __device__ __forceinline__ void reflect(double (&a)[T][SLOTS], int slot, int owner) {
        const int k = slot * GC + owner, c = Team::column();
        double* row = R + row_start(Q, k);
        const double diagonal = row[k];
        double v[T], dot[SLOTS], old[SLOTS];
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
        double square = 0;
        if constexpr (Team::BLOCK) {
#pragma unroll
            for (int t = 0; t < T; ++t) square += v[t] * v[t];
        } else {
            square = GC > 1 ? __shfl_sync(WHOLE_WARP, dot[slot], owner, GC) : dot[slot];
            __syncwarp();  // every lane has read the row that is about to change
        }
        // Rows of zeros change no bit, so a model does not feel the tiles that it takes for a longer neighbour.
        const bool skip = square < NEGLIGIBLE_SQUARE;
        square += diagonal * diagonal;
        const double inverse_norm = rsqrt(skip ? 1 : square);
        const double beta = -copysign(square * inverse_norm, diagonal), head = diagonal - beta;
        const double scale = skip ? 0 : -inverse_norm * __drcp_rn(skip ? 1 : fabs(head));  // 1 / (beta head)
#pragma unroll
        for (int m = 0; m < SLOTS; ++m) {
            if (m < slot) continue;
            const int j = m * GC + c;
            const double s = (head * old[m] + dot[m]) * scale;
            if (Team::row() == 0 && j >= k && j < Q) row[j] = j > k ? old[m] + s * head : skip ? diagonal : beta;
            if (GC == 1 && m == slot) continue;
#pragma unroll
            for (int t = 0; t < T; ++t) a[t][m] += s * v[t];
        }
    }
};

// Fills `triangle` from the segment's rows. The whole team calls, and may read the triangle on return.
template <class Team, int T>
__device__ void fold_rows(const Segment& segment, Triangle& triangle) {
    Folder<Team, T> folder(triangle);
    Tile<Team, T, Q, Team::COLUMNS == 1 && P % 2 == 0 ? 2 : 1> tile;
    Tally tally;
    for (int first = 0, end = segment.longest(); first < end; first += tile.HEIGHT) {
        tile.load(segment, first);
        tally.add(tile);
        tile.weigh();
        folder.take(tile.x);
    }
    folder.finish();
    tally.store<Team>(triangle, true);
    Team::sync();
}

// Has `fill` build a triangle in shared memory where it fits, else in place: only block teams, which always have a job
// of their own, need that.
template <class Team, class Fill>
__device__ void build(Triangle& result, bool stores, Fill fill) {
    static_assert(IN_SHARED || Team::BLOCK, "an idle team would write its neighbour's result");
    Triangle& triangle = IN_SHARED ? scratch<Team, Triangle>(nullptr) : result;
    fill(triangle);
    if (IN_SHARED && stores) Team::copy(result, triangle);
}
