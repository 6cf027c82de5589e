// Locates and reads a range of one model's rows, for any layout, dtype and strides.
#include "common/team.cuh"
#include "common/operand.cuh"
#include "records.h"

// Each of `count` models is cut into `segments` segments of `segment_rows` rows. Later ones may be short, or empty.
struct Rows {
    Batch batch;
    Operand X, y, weights, offset;
    Operand column;      // if HAS_COLUMN, the last column of the design; `missing` stands for NaN in it
    Operand begin, end;  // if RAGGED, the model's places in `order`, or in the arrays themselves unless ORDERED
    long long n, segment_rows, segments, count;
    const long long* models;  // their numbers in the batch, or null for all of it
    const long long* order;
    const long long* times;  // of each row, or null for its place. If DISCOUNTED, weights halve each `halflife` of age
    double missing, halflife;

    __device__ Index model(Index item) const { return models ? whole_at(models, item) : item; }
    __device__ Index place(const Operand& operand, Index model) const {
        return read_index(batch.locate(operand, model));
    }
    __device__ Index row_at(Index place) const { return ORDERED ? whole_at(order, place) : place; }

    // The time of the last row of a span that ends at `end`, and the discount at the time `now` of that row.
    __device__ Index time_before(Index end) const {
        return DISCOUNTED && times ? whole_at(times, row_at(max(end - 1, Index(0)))) : end;
    }
    __device__ Real discount(Index now, Index end) const { return decay(now - time_before(end)); }
    __device__ Real decay(Index age) const {
        return DISCOUNTED ? exp(real(max(age, Index(0))) / halflife * -0.6931471805599453) : 1;
    }
};

struct Source {
    const Rows& rows;
    Index model;
    Whole length;
    Address X, y, weights, offset, column, order;
    Index start, now = 0;

    // Up to `most` rows of a model, from position `first` on.
    __device__ Source(const Rows& rows, Index model, Index first, Index most)
        : rows(rows), model(model), length(max(most, Index(0))), order(address(rows.order, 8 * first)), start(first) {
        if (DISCOUNTED && any(length > 0)) now = rows.time_before(rows.place(rows.end, model));
        if constexpr (ORDERED) first = 0;
        X = rows.batch.locate(rows.X, model, first * rows.X.row);
        y = rows.batch.locate(rows.y, model, first * rows.y.row);
        weights = rows.batch.locate(rows.weights, model, first * rows.weights.row);
        offset = rows.batch.locate(rows.offset, model, first * rows.offset.row);
        column = rows.batch.locate(rows.column, model, first * rows.column.row);
    }

    // Segment number `part` of the launch's model number `item`.
    __device__ static Source of(const Rows& rows, Index item, Index part, double* = nullptr) {
        const Index model = rows.model(item);
        const Index first = (RAGGED ? rows.place(rows.begin, model) : 0) + part * rows.segment_rows;
        const Index end = RAGGED ? rows.place(rows.end, model) : rows.n;
        return {rows, model, first, min(Index(rows.segment_rows), end - first)};
    }

    // The greatest length among the teams of a warp, which must all loop alike. Every lane of the warp calls.
    __device__ int longest() const {
        return RAGGED ? Team<1, WARP / PACK>::greatest(greatest_of(length)) : int(rows.segment_rows);
    }

    // A copy, whose length is 0 unless `wanted` holds.
    __device__ Source if_any(Flag wanted) const {
        Source own = *this;
        if (!any(wanted)) own.length = 0;
        return own;
    }

    __device__ bool can_read(int i) const { return all(i < length); }
    __device__ void stage(int) const {}
    __device__ void prefetch(int) const {}

    __device__ Index row(int i) const { return ORDERED ? read_index(order + 8ll * i) : i; }
    __device__ Real response(int i) const { return read<YType>(y + row(i) * rows.y.row); }
    __device__ Real given_weight(int i) const {
        return WEIGHTED ? read<WeightType>(weights + row(i) * rows.weights.row) : 1;
    }
    __device__ Real discount(int i) const { return rows.discount(now, i < length ? start + (i + 1) : 0); }
    __device__ Real weight(int i) const { return DISCOUNTED ? given_weight(i) * discount(i) : given_weight(i); }
    __device__ Real known(int i) const { return HAS_OFFSET ? read<OffsetType>(offset + row(i) * rows.offset.row) : 0; }
    __device__ Real target(int i) const { return HAS_OFFSET ? response(i) - known(i) : response(i); }

    __device__ Real stored(int i) const { return read<ColumnType>(column + row(i) * rows.column.row); }
    __device__ Real unless_missing(Real value) const { return value == rows.missing ? not_a_number() : value; }

    __device__ Address place(int i, int j) const {
        if constexpr (DENSE) return X + (row(i) * STORED_COLUMNS + j) * int(sizeof(XType));
        else return X + row(i) * rows.X.row + j * rows.X.column;
    }

    __device__ Real entry(int i, int j) const {
        return HAS_COLUMN && j == STORED_COLUMNS ? unless_missing(stored(i)) : read<XType>(place(i, j));
    }

    // RUN adjacent entries of row i, from column j, which is a multiple of RUN.
    template <int RUN>
    __device__ void load_run(Real* to, int i, int j) const {
        if constexpr (RUN == 2 && PAIRS_ALIGNED) {
            const XPair pair = __ldg((const XPair*)nth(place(i, j), 0));
            to[0] = widen(pair.x), to[1] = widen(pair.y);
        } else {
#pragma unroll
            for (int k = 0; k < RUN; ++k) to[k] = entry(i, j + k);
        }
    }
};
