// Fits rolling windows from Gram matrices in two doubles, on the CPU. A job is a run of RUN consecutive windows, and each
// window is a head, before the run's first row, and a tail. The shortest head comes from the tree (tree.cuh), which
// `rows.column` locates. Heads then grow backwards and tails forwards, so a window costs two rows and none is subtracted.
#include "least_squares/source.cuh"
#include "least_squares/from_cross.cuh"
#include "least_squares/tree.cuh"
#include "common/scratch.cuh"

using Lane = Team<1, 1>;
constexpr int AHEAD = 4;  // the turns by which scattered rows are prefetched
constexpr long long CROSS_BYTES = 8 * FIELDS_OF<Cross>;

// A row of [X | y | 1] in each job. One that is unused holds zeros.
struct Row {
    Real z[Q], weight, tallies[TALLIES];
};

// The rows of each job's series, by their places in time.
struct Series {
    const Rows& rows;
    Index X, y, weights;
    Real common_weight = WEIGHTED ? at<WeightType>(weights) : 1;  // of all the rows, if it is broadcast

    Series(const Rows& rows, Index model)
        : rows(rows), X(rows.batch.locate(rows.X, model).starts), y(rows.batch.locate(rows.y, model).starts),
          weights(rows.batch.locate(rows.weights, model).starts) {}

    template <class Stored>
    static __forceinline__ Real at(Index addresses, long long bytes = 0) {
        return by_lane<Real>([&](int lane) { return widen(__ldg((const Stored*)(addresses[lane] + bytes))); });
    }

    __forceinline__ Row row(Index place, Flag wanted) const {
        const Index row = rows.row_at(place & wanted), start = X + row * rows.X.row;
        Row own;
        for (int j = 0; j < P; ++j) own.z[j] = at<XType>(start, j * rows.X.column);
        own.z[P] = at<YType>(y + row * rows.y.row), own.z[P + 1] = 1;
        const Real w = !WEIGHTED ? 1 : rows.weights.row ? at<WeightType>(weights + row * rows.weights.row) : common_weight;
        Flag missing = w != w, valid = w >= 0 && isfinite(w), tiny = w < TINY_VALUE;
        for (int j = 0; j <= P; ++j) {
            const Real size = fabs(own.z[j]);
            missing |= size != size, valid &= size < infinity(), tiny |= size > 0 && size < TINY_VALUE;
        }
        const Flag live = wanted && w != 0 && (OMIT ? ~missing : wanted);
        for (int j = 0; j < Q; ++j) own.z[j] = live ? own.z[j] : 0;
        own.weight = live ? w : 1;
        own.tallies[0] = one_if(live), own.tallies[2] = one_if(live && !valid), own.tallies[3] = one_if(live && tiny);
        own.tallies[1] = DISCOUNTED ? one_if(live) : WEIGHTED ? log(own.weight) : 0;
        return own;
    }

    // Starts to fetch rows that `order` scatters.
    void prefetch(Index place) const {
        const Index row = rows.row_at(place), first = X + row * rows.X.row, response = y + row * rows.y.row;
        for (int lane = 0; lane < PACK; ++lane) {
            __builtin_prefetch((const char*)first[lane], 0, 2), __builtin_prefetch((const char*)response[lane], 0, 2);
            if (DISCOUNTED && rows.times) __builtin_prefetch(rows.times + row[lane], 0, 2);
        }
    }
};

__forceinline__ Pair times(Pair sum, Real factor) {
    const Pair product = two_product(sum.hi, factor);
    return {product.hi, fma(sum.lo, factor, product.lo)};
}

// The operations on a Cross, for its first WIDTH columns. Sums are normalised only by `join`.
template <int WIDTH>
struct Columns {
    static constexpr int TIMES = Q <= 6 ? Q : 1;  // wider loops would take long to compile unrolled

    template <class Take>
    static __forceinline__ void each(Take take) {
#pragma clang loop unroll_count(TIMES)
        for (int i = 0; i < WIDTH; ++i)
#pragma clang loop unroll_count(TIMES)
            for (int j = i; j < WIDTH; ++j) take(i, j, row_start(Q, i) + j);
    }

    // to = older * from + newer * row. The factors count only if DISCOUNTED.
    static __forceinline__ void add_row(Cross& to, const Cross& from, Real older, const Row& row, Real newer) {
        const Real weight = DISCOUNTED ? row.weight * newer : row.weight;
        each([&](int i, int j, int place) __attribute__((always_inline)) {
            const Pair before = {from.hi[place], from.lo[place]}, kept = DISCOUNTED ? times(before, older) : before;
            const Pair left = WEIGHTED ? two_product(weight, row.z[i]) : Pair(row.z[i], 0);
            TwoDoubleSum sum = {kept.hi, kept.lo};
            if (j == P + 1) sum.add(left.hi);
            else sum.add_product(left.hi, row.z[j]);
            if (WEIGHTED) sum.add_small_product(left.lo, row.z[j]);
            to.hi[place] = sum.hi, to.lo[place] = sum.lo;
        });
        for (int k = 0; k < TALLIES; ++k) {
            const Real before = from.hi[ENTRIES + k];
            to.hi[ENTRIES + k] = DISCOUNTED && k == 1 ? older * before + newer * row.tallies[k] : before + row.tallies[k];
        }
    }

    // to = factor * older + newer, where `when` holds, and otherwise `newer`.
    static __forceinline__ void join(Cross& to, const Cross& older, Real factor, const Cross& newer, Flag when) {
        each([&](int, int, int place) __attribute__((always_inline)) {
            const Pair before = {older.hi[place], older.lo[place]}, kept = DISCOUNTED ? times(before, factor) : before;
            const Pair sum = two_sum(newer.hi[place], when ? kept.hi : 0);
            const Pair total = fast_two_sum(sum.hi, sum.lo + (newer.lo[place] + (when ? kept.lo : 0)));
            to.hi[place] = total.hi, to.lo[place] = total.lo;
        });
        for (int k = ENTRIES; k < ENTRIES + TALLIES; ++k)
            to.hi[k] = newer.hi[k] + (when ? (DISCOUNTED && k == ENTRIES + 1 ? factor * older.hi[k] : older.hi[k]) : 0);
    }
};

// The Gram matrix of some rows. If DISCOUNTED, also that of X alone with the squares of the discounts.
struct Grams {
    Cross of[1 + DISCOUNTED];

    __forceinline__ void add_row(const Grams& from, Real older, const Row& row, Real newer) {
        Columns<Q>::add_row(of[0], from.of[0], older, row, newer);
        if constexpr (DISCOUNTED) Columns<P>::add_row(of[DISCOUNTED], from.of[DISCOUNTED], older * older, row, newer * newer);
    }

    void clear(Flag when) {
        for (int k = 0; k < FIELDS_OF<Grams>; ++k) set(when, ((Real*)this)[k], 0);
    }
};

// The covariance of a discounted window. `discounts.py` finds it on other devices, and for windows flagged in `redo`.
struct Spread { Real cov_root[P][P], divisor, df; };

struct Workspace : CrossFit {
    Grams tail, heads[RUN + 1];
    Real product[P][P];

    // Puts the sums of the rows from `begin` up to `end` in the last head, discounted to the time `now`.
    __noinline__ void sum_span(const Series& series, Index model, Index begin, Index end, Index now, const Tree& tree) {
        const Rows& rows = series.rows;
        Grams& sum = heads[RUN];
        Lane::clear(sum);
        const Split split = Split::of<LEAF_ROWS>(begin, end, tree.levels > 0);
#pragma clang loop unroll(disable)
        for (int side = 0; side < 2; ++side) {
            const Index last = side ? end : split.head_end;
            const Index first = side ? split.tail_begin : begin;
            for (Index place = first; ORDERED && any(place < last); place += 1) series.prefetch(place & (place < last));
            for (Index place = first; any(place < last); place += 1)
                sum.add_row(sum, 1, series.row(place, place < last), rows.discount(now, min(place + 1, last)));
        }
        const Address nodes = rows.batch.locate(rows.column, model);
        for_each_node(split.first, split.stop, tree, [&](Index node, Index node_end, Flag when) {
            const Real factor = rows.discount(now, node_end & when);
            const Address at = nodes + (node & when) * CROSS_BYTES;
#pragma clang loop unroll(disable)
            for (int k = 0; k <= (DISCOUNTED && tree.squared); ++k) {
                Remote<Cross>{at + k * tree.squared}.load(cross);
                Columns<Q>::join(cross, cross, k ? factor * factor : factor, sum.of[k], when);
                for (int f = 0; f < FIELDS_OF<Cross>; ++f) set(when, ((Real*)&sum.of[k])[f], ((Real*)&cross)[f]);
            }
        });
    }

    // Gives the model the covariance of discounted weights. `cross` holds the sums with their squares.
    __forceinline__ void discount(Spread& spread, bool* redo, Index index) {
        const Real* R = cholesky.of<Lane, P>(cross).entries;
        Real trace = 0, size = 0, *sizes = model.spare, *norms = sums.gradient;
        Flag doubtful = false;
        for (int i = 0; i < P; ++i) {
            norms[i] = sqrt(cross.hi[row_start(Q, i) + i]), sizes[i] = 0;
            doubtful |= factor.scale[i] > 0 && !(norms[i] >= LOWEST_NORM);
            for (int k = 0; k <= i; ++k) sizes[i] += norms[k] * fabs(factor.inverse[row_start(P, k) + i]);
        }
        for (int i = 0; i < P; ++i) {
            for (int j = i; j < P; ++j) {
                Real sum = 0;
                for (int k = i; k <= j; ++k) sum += R[row_start(Q, i) + k] * factor.inverse[row_start(P, k) + j];
                product[i][j] = sum, trace += sum * sum, size += fabs(sum) * sizes[j];
            }
        }
        const Discounting found =
            discounting(factor.log_weights, cross.hi[ENTRIES + 1], trace, size, factor.nobs - factor.rank);
        const Real sigma = model.estimate.residual * rsqrt(found.divisor);
        spread.divisor = found.divisor, spread.df = found.df;
        for (int j = 0; j < P; ++j) {
            Real square = 0, terms = 0;
            for (int k = j; k < P; ++k) terms += fabs(factor.inverse[row_start(P, j) + k]) * sizes[k];
            for (int i = 0; i < P; ++i) {
                Real sum = 0;
                for (int k = max(i, j); k < P; ++k) sum += factor.inverse[row_start(P, j) + k] * product[i][k];
                spread.cov_root[j][i] = sigma * sum, square += sum * sum;
            }
            const Real length = sqrt(square);
            doubtful |= length < LEAST_RESOLVED * terms;
            model.standard_error[j] = factor.scale[j] > 0 ? sigma * length : not_a_number();
        }
        doubtful = model.status == RETRY || (doubtful && model.status <= RANK_DEFICIENT);
        for (int lane = 0; any(doubtful) && lane < PACK; ++lane)
            if (doubtful[lane]) redo[index[lane]] = true;
    }
};

// Each series has `windows` windows, which end at consecutive places from `first` + 1 on. `first` is a multiple of
// RUN, and `numbers` gives their numbers along the batch's last axis, unless they are in order.
//
// If `windows` is 0, a job is instead a span of any rows, whose sums go to `crosses`. Without those, the spans are the
// nodes of a level of the tree, from its node `first` on.
extern "C" __global__ void __launch_bounds__(THREADS)
    walk_windows(const Rows rows, const Tree tree, long long first, long long windows, const long long* numbers,
                 Records<Cross> crosses, const Solution solution, const Settings settings, Records<Spread> spreads,
                 bool* redo) {
    Workspace& work = scratch<Lane, Workspace>(shared);
    if (!windows) {
        const Index job = Job<Lane>(blockIdx.x, rows.count).index, model = rows.model(job);
        const Index begin = rows.place(rows.begin, model), end = rows.place(rows.end, model);
        work.sum_span(Series(rows, model), model, begin, end, rows.time_before(end), tree);
        const Index node = first + truncated(real(begin) / real(max(end - begin, Index(1))));
        const Address to = crosses.array ? crosses[job].start : rows.batch.locate(rows.column, model, node * CROSS_BYTES);
#pragma clang loop unroll(disable)
        for (int k = 0; k <= (DISCOUNTED && tree.squared); ++k) {
            Columns<Q>::join(work.cross, work.cross, 1, work.heads[RUN].of[k], false);
            Remote<Cross>{to + k * tree.squared}.store(work.cross);
        }
        return;
    }
    const long long runs = (windows + RUN - 1) / RUN;
    const Index job = Job<Lane>(blockIdx.x, rows.count / windows * runs).index;
    const Index outer = truncated(real(job) / double(runs)), own = (job - outer * runs) * RUN;
    const Index pivot = first + own, now = rows.time_before(pivot);
    const Series series(rows, outer * windows);
    Index models[RUN], begins[RUN], reach = 0;
    for (int t = 0; t < RUN; ++t) {
        const Index window = min(own + t, Index(windows - 1));  // turns past the last window repeat it
        const Index number = numbers ? whole_at(numbers, window) : window;
        models[t] = outer * windows + number, begins[t] = whole_at((const long long*)rows.begin.base, number);
        if (ORDERED && t < AHEAD) series.prefetch(first + window);
    }
    for (int t = 0; t < RUN; ++t) set(t ? begins[t] <= pivot : Flag(-1), reach, min(begins[t], pivot));

    work.sum_span(series, models[0], reach, pivot, now, tree);
    const Grams *heads[RUN], *head = work.heads + RUN;
    for (int t = RUN - 1; t >= 0; heads[t--] = head) {
        for (Flag grows; any(grows = reach > begins[t]); reach -= grows & 1, head = work.heads + t)
            work.heads[t].add_row(*head, 1, series.row(reach - 1, grows), rows.discount(now, reach));
    }

    Index start = pivot, latest = now;
    Lane::clear(work.tail), reach = pivot;
#pragma clang loop unroll(disable)
    for (int t = 0; t < RUN; ++t) {
        const Index end = first + min(own + t + 1, Index(windows)), model = models[t];
        solution.reserve(model);
        if (ORDERED && t + AHEAD < RUN) series.prefetch(first + min(own + t + AHEAD, Index(windows - 1)));
        if (DISCOUNTED && P <= 8) spreads[model].reserve();
        if (const Flag restarts = begins[t] > start; any(restarts))
            work.tail.clear(restarts), set(restarts, start, begins[t]), set(restarts, reach, begins[t]);
        for (Flag grows; any(grows = reach < end); reach += grows & 1) {
            const Index earlier = latest;
            set(grows, latest, rows.time_before(reach + (grows & 1)));
            work.tail.add_row(work.tail, rows.decay(latest - earlier), series.row(reach, grows), 1);
        }
        const Real factor = rows.decay(latest - now);
        const Flag has_head = begins[t] < pivot;
        Columns<Q>::join(work.cross, heads[t]->of[0], factor, work.tail.of[0], has_head);
        work.solve<Lane>(model, settings, true);
        if constexpr (DISCOUNTED) {
            Columns<P>::join(work.cross, heads[t]->of[DISCOUNTED], factor * factor, work.tail.of[DISCOUNTED], has_head);
            auto&& spread = output(spreads[model]);
            work.discount(spread, redo, model);
        }
        work.store<Lane>(solution, model);
    }
}
