// Householder QR that keeps its reflectors, in LAPACK's form, with column pivoting.
//
// The lanes of one column are adjacent in a warp. Pivoting moves no data: it records each column's place in the result.
// Each column is scaled by a power of two when loaded, so that no square overflows or underflows.
#include "common/team.cuh"
#include "common/operand.cuh"
#include "common/packed.cuh"
#include "rules.h"
#include "common/scratch.cuh"

struct Matrices {
    Batch batch;
    Operand A;
    long long n, p, first, count;
    const long long* order;  // p column numbers a matrix, or null for the order that they are in
};

struct Column {
    double unit, original, remaining;  // the scale; the unscaled norms of the column and of its unreduced part
    double below, diagonal;            // scaled: the sum of squares below the next diagonal; its diagonal entry of R
    long long place;                   // in the result; -1 until it is chosen
};

// With HELD rows a lane, a matrix lives in registers, a column to each group of lanes, and `v` and the Columns in
// shared memory. With HELD = 0 all three are in `overflow`.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) qr(const __grid_constant__ Matrices task,
                                                                 double* reflectors, double* taus,
                                                                 long long* pivots, double* overflow) {
    constexpr int GR = QrTeam::ROWS, GC = QrTeam::COLUMNS, UNROLL = HELD ? HELD : 4;
    using Row = IndexType;
    static_assert(sizeof(Column) == 8 * COLUMN_DOUBLES && (!HELD || SCRATCH_DOUBLES == GR * HELD + GC * COLUMN_DOUBLES),
                  "the launcher has the wrong size for this scratch");
    Job<QrTeam> job(blockIdx.x, task.count);
    job.index += task.first;
    const Row n = task.n, depth = HELD ? HELD : (n + GR - 1) / GR, height = depth * GR;
    const int p = task.p, r = QrTeam::row(), c = QrTeam::column(), steps = min(task.n, task.p);
    const int width = HELD ? GC : ceil_div(p, GC) * GC;
    const long long bookkeeping = height + width * (sizeof(Column) / 8);
    double* v = HELD ? shared + QrTeam::in_block() * int(bookkeeping | 1)
                     : overflow + QrTeam::in_grid(blockIdx.x) * (bookkeeping + (long long)height * width);
    Column* columns = (Column*)(v + height);
    double held[HELD ? HELD : 1];
    const auto a = [&](Row t, int j) -> double& {
        return HELD ? held[HELD ? t : 0] : v[bookkeeping + (long long)j * height + t * GR + r];
    };
    // In registers, only a lane's first TOP rows can be on or above a diagonal. The others need no tests.
    constexpr int TOP = HELD ? ceil_div(GC + 1, GR) : 0;
    // In memory, loops skip the rows above row k, and so a team of one lane needs no tests at all.
    const auto is_below = [&](Row t, int k) { return (HELD && t >= TOP) || t * GR + r > k; };
    const auto from = [&](int k) { return HELD ? 0 : k / GR; };
    // The sum of products down a column, in four parts, so that the additions need not wait for one another.
    const auto sum_down = [&](int j, int k, auto factor) {
        ANY_ORDER
        double parts[4] = {};
#pragma unroll UNROLL
        for (Row t = from(k); t < depth; ++t) parts[HELD ? t % 4 : 0] += factor(t) * a(t, j);
        return (parts[0] + parts[1]) + (parts[2] + parts[3]);
    };
    // Records column j's sum of squares below row k + 1, for its Householder vector, and its norm below row k, for
    // pivoting.
    const auto measure = [&](int j, int k, bool waiting) {
        const double next = sum_down(j, k + 2, [&](Row t) { return QrTeam::ALONE || is_below(t, k + 1) ? a(t, j) : 0; });
        double first = 0;
#pragma unroll UNROLL
        for (Row t = from(k + 1); t < (HELD ? min(TOP, HELD) : min(depth, Row((k + 1) / GR + 1))); ++t)
            if (t * GR + r == k + 1) first = a(t, j) * a(t, j);
        const double below = QrTeam::sum_rows(next), square = BY_NORM ? below + QrTeam::sum_rows(first) : 0;
        if (r == 0 && waiting) columns[j].below = below, columns[j].remaining = columns[j].unit * sqrt(square);
    };

    const char* A = task.batch.locate(task.A, job.index);
    for (int j = c; j < width; j += GC) {
        int largest = 0;  // by the high words
#pragma unroll UNROLL
        for (Row t = 0; t < depth; ++t) {
            const Row i = t * GR + r;
            a(t, j) = i < n && j < p ? read<AType>(A + i * task.A.row + j * task.A.column) : 0;
            largest = max(largest, __double2hiint(a(t, j)) & 0x7fffffff);
        }
        const int exponent = min(max(QrTeam::over_rows(largest, QrTeam::Greater()) >> 20, 1), 2045);
        const double unit = __hiloint2double(exponent << 20, 0), shrink = __hiloint2double((2046 - exponent) << 20, 0);
#pragma unroll UNROLL
        for (Row t = 0; t < depth; ++t) a(t, j) *= shrink;
        if (r == 0) columns[j].unit = unit, columns[j].diagonal = 0, columns[j].place = j < p ? -1 : p;
        measure(j, -1, true);
        if (r == 0) columns[j].original = columns[j].remaining;
    }
    QrTeam::sync();

    for (int k = 0; k < p; ++k) {
        int pivot = task.order ? int(task.order[job.index * p + k]) : k;
        if constexpr (BY_NORM) {
            // Each warp of the team reaches the same choice by itself.
            constexpr int LANES = HELD && GC < 32 ? GC : WARP;
            using Voters = Team<1, LANES>;
            double most = -1, its_original = 0;
            for (int j = Voters::lane(); j < p; j += LANES)
                if (columns[j].place < 0 && columns[j].remaining > most)
                    most = columns[j].remaining, its_original = columns[j].original;
            const double best = Voters::greatest(most),
                         best_original = Voters::greatest(most == best ? its_original : 0);
            pivot = p;
            for (int j = Voters::lane(); j < p && pivot == p; j += LANES)
                if (columns[j].place < 0 && !is_behind(columns[j].remaining, columns[j].original, best, best_original))
                    pivot = j;
            pivot = Voters::least(pivot);
            QrTeam::sync();
        }
        if (c == pivot % GC) {
            if (r == 0) columns[pivot].place = k;
#pragma unroll UNROLL
            for (Row t = 0; t < depth; ++t) v[t * GR + r] = a(t, pivot);
        }
        if (job.stores && QrTeam::lane() == 0) pivots[job.index * p + k] = pivot;
        QrTeam::sync();
        if (k >= steps) continue;

        // The Householder vector is (head, v below row k) / head. The division is deferred until the matrix is written
        // out.
        const double alpha = v[k], below = columns[pivot].below;
        const bool skip = below < NEGLIGIBLE_SQUARE;
        const double square = skip ? 1 : alpha * alpha + below, inverse_norm = rsqrt(square);
        const double beta = skip ? alpha : -copysign(square * inverse_norm, alpha), head = alpha - beta;
        const double inverse_head = skip ? 0 : __drcp_rn(head), scale = -inverse_norm * fabs(inverse_head);
        if (job.stores && QrTeam::lane() == 0) taus[job.index * steps + k] = fabs(head) * inverse_norm;
        if constexpr (QrTeam::ALONE) v[k] = head;
        for (int j = c; j < width; j += GC) {
            const bool waiting = columns[j].place < 0;
            if (!HELD && !waiting && j != pivot) continue;  // a column is a whole warp here
            const auto reflector = [&](Row t) {
                return QrTeam::ALONE || is_below(t, k) ? v[t * GR + r] : t * GR + r == k ? head : 0;
            };
            const double dot = QrTeam::sum_rows(sum_down(j, k, reflector));
            if (waiting) {
#pragma unroll UNROLL
                for (Row t = from(k); t < depth; ++t) a(t, j) += dot * scale * reflector(t);
            }
            if (HELD || BY_NORM || task.order || j == k + 1) measure(j, k, waiting);
            if (r == 0 && j == pivot) columns[j].diagonal = beta, columns[j].remaining = inverse_head;
        }
        QrTeam::sync();
    }

    for (int j = c; job.stores && j < p; j += GC) {
        const Column column = columns[j];  // `remaining` is now 1 / head
        double* out = reflectors + job.index * task.n * p + column.place;
#pragma unroll UNROLL
        for (Row t = 0; t < depth; ++t) {
            const Row i = t * GR + r;
            const double of_R = (i == column.place ? column.diagonal : a(t, j)) * column.unit;
            if (i < n) out[i * p] = is_below(t, int(column.place)) ? a(t, j) * column.remaining : of_R;
        }
    }
}
