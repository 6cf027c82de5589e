// Loads and stores between each job's own memory and the SIMD lanes of a pack (see real.cuh).

template <class Stored>
__forceinline__ double widen(Stored value) { return value; }

// One address per job. Advancing all equally changes only `offset`, which keeps loops in scalar registers.
struct Address {
    static constexpr long long UNEVEN = -1;
    Index starts;
    long long offset, apart;  // `apart` is the distance from each job's place to the next one's, or UNEVEN

    Address() = default;
    __forceinline__ explicit Address(Index starts) : starts(starts), offset(0), apart(starts[1] - starts[0]) {
        if (any(starts != starts[0] + places() * apart)) apart = UNEVEN;
    }
    __forceinline__ char* of(int lane) const { return (char*)(starts[lane] + offset); }
    __forceinline__ Address operator+(long long bytes) const {
        Address moved = *this;
        moved.offset += bytes;
        return moved;
    }
    __forceinline__ Address operator+(Index bytes) const { return Address(starts + offset + bytes); }
};

__forceinline__ Address address(const void* base, Index bytes) { return Address((long long)base + bytes); }

__forceinline__ const char* nth(const Address& at, int lane) { return at.of(lane); }

// PACK adjacent entries.
template <class Stored>
__forceinline__ Real read_adjacent(const char* at) {
    typedef Stored Run __attribute__((ext_vector_type(PACK)));
    Run run;
    memcpy(&run, at, sizeof run);
    return __builtin_convertvector(run, Real);
}

template <class Stored>
__forceinline__ Real read(const Address& at) {
    if (at.apart == 0) return widen(__ldg((const Stored*)at.of(0)));
    if (at.apart == sizeof(Stored)) return read_adjacent<Stored>(at.of(0));
    return by_lane<Real>([&](int lane) { return widen(__ldg((const Stored*)at.of(lane))); });
}

template <class Stored>
__forceinline__ Real read_if(Flag when, const Address& at) {
    if (all(when)) return read<Stored>(at);
    return by_lane<Real>([&](int lane) { return when[lane] ? widen(__ldg((const Stored*)at.of(lane))) : 0; });
}

__forceinline__ Index read_index(const Address& at) {
    return by_lane<Index>([&](int lane) { return __ldg((const long long*)at.of(lane)); });
}

template <class T>
__forceinline__ Index whole_at(const T* array, Index index) {
    return by_lane<Index>([&](int lane) { return array[index[lane]]; });
}

struct Doubles {
    Address start;
    __forceinline__ Doubles(double* array, Index index) : start(address(array, 8 * index)) {}
    __forceinline__ Real get(long long at) const { return read<double>(start + 8 * at); }
    __forceinline__ void put(long long at, Real value) const {
        if (start.apart == 8) return (void)memcpy(start.of(0) + 8 * at, &value, sizeof value);
        for (int lane = 0; lane < PACK; ++lane) ((double*)start.of(lane))[at] = value[lane];
    }
};

// One round of a transposition: in each pair of rows SIZE apart, swaps the blocks of SIZE lanes off the diagonal.
template <int SIZE, int... LANE>
__forceinline__ void swap_blocks(Real (&rows)[PACK]) {
    if constexpr (sizeof...(LANE) < PACK) {
        swap_blocks<SIZE, LANE..., sizeof...(LANE)>(rows);
    } else {
#pragma clang loop unroll(full)
        for (int i = 0; i < PACK; ++i) {
            if (i & SIZE) continue;
            const Real upper = rows[i], lower = rows[i + SIZE];
            rows[i] = __builtin_shufflevector(upper, lower, (LANE & SIZE ? PACK + LANE - SIZE : LANE)...);
            rows[i + SIZE] = __builtin_shufflevector(upper, lower, (LANE & SIZE ? PACK + LANE : LANE + SIZE)...);
        }
    }
}

template <int SIZE = 1>
__forceinline__ void transpose(Real (&rows)[PACK]) {
    swap_blocks<SIZE>(rows);
    if constexpr (2 * SIZE < PACK) transpose<2 * SIZE>(rows);
}

// Loads entries `first` up to `first + PACK` of each job's contiguous array, transposed so that each job has a lane.
template <class Stored>
__forceinline__ void read_square(const Address& from, int first, Real (&square)[PACK], long long ahead = 0) {
#pragma clang loop unroll(full)
    for (int lane = 0; lane < PACK; ++lane) {
        const char* at = from.of(lane) + first * sizeof(Stored);
        square[lane] = read_adjacent<Stored>(at);
        if (ahead) __builtin_prefetch(at + ahead);
    }
    transpose(square);
}

// Reads `count` entries of each job, `step` bytes apart, into to[0], to[stride], ... Prefetches `ahead` bytes further
// on.
template <class Stored>
__noinline__ void read_run(const Address& from, long long step, int count, Real* to, int stride, long long ahead) {
    const Address start = from;
    if (start.apart == 0) {
        const char* shared_run = start.of(0);
        for (int k = 0; k < count; ++k) to[k * stride] = widen(__ldg((const Stored*)(shared_run + k * step)));
        return;
    }
    if (step != sizeof(Stored) || count < PACK || start.apart == step) {
#pragma clang loop unroll(disable)
        for (int k = 0; k < count; ++k) {
            to[k * stride] = read<Stored>(start + k * step);
            __builtin_prefetch(start.of(0) + k * step + 128, 0, 2);  // for later packs, if the jobs are adjacent
        }
        return;
    }
    for (int k = 0; k < count; k += PACK) {
        const int first = min(k, count - PACK);  // the last square overlaps the one before
        Real square[PACK];
        read_square<Stored>(start, first, square, ahead);
#pragma clang loop unroll(full)
        for (int i = 0; i < PACK; ++i) to[(first + i) * stride] = square[i];
    }
}

template <class Team, class Stored, int T>
__forceinline__ void read_turns(Real (&to)[T], const Address& from, long long step, int length) {
    read_run<Stored>(from, step, length, to, 1, 512);
    for (int t = length; t < T; ++t) to[t] = 0;
}

// Writes `count` contiguous doubles of each job: the reverse of read_run.
inline __noinline__ void write_run(const Address& to, int count, const Real* from) {
    const Address start = to;
    for (int k = 0; k < count && count < PACK; ++k)
        for (int lane = 0; lane < PACK; ++lane) ((double*)start.of(lane))[k] = from[k][lane];
    for (int k = 0; k < count && count >= PACK; k += PACK) {
        const int first = min(k, count - PACK);
        Real square[PACK];
        memcpy(square, from + first, sizeof square);
        transpose(square);
#pragma clang loop unroll(full)
        for (int lane = 0; lane < PACK; ++lane) memcpy(start.of(lane) + 8 * first, square + lane, sizeof(Real));
    }
}

// Each job's record in memory, where its fields are doubles. It converts to a copy in lanes.
template <class Record>
struct Remote {
    static constexpr int FIELDS = sizeof(Record) / sizeof(Real);
    Address start;
    void load(Record& record) const { read_run<double>(start, 8, FIELDS, (Real*)&record, 1, 0); }
    void store(const Record& record) const { write_run(start, FIELDS, (const Real*)&record); }
    // Fetches the records' cache lines for writing, so that a later store need not wait for memory.
    void reserve() const {
        const int jobs = start.apart == 8 * FIELDS ? 1 : PACK, bytes = 8 * FIELDS * (PACK / jobs);
        for (int lane = 0; lane < jobs; ++lane)
            for (int at = 0; at < bytes; at += 64) __builtin_prefetch(start.of(lane) + at + 56, 1);
    }
    operator Record() const {
        Record record;
        load(record);
        return record;
    }
};

template <class Record>
struct Records {
    double* array;
    Remote<Record> operator[](Index index) const { return {address(array, index * (8 * Remote<Record>::FIELDS))}; }
    template <class Other> explicit operator Records<Other>() const { return {array}; }
};
template <class Record>
struct Records<const Record> : Records<Record> {};

template <class Record>
__forceinline__ Real field_of(const Remote<Record>& record, int field) { return read<double>(record.start + 8ll * field); }

template <class Record>
struct Output : Record {
    const Remote<Record> place;
    explicit Output(const Remote<Record>& place) : place(place) {}
    ~Output() { place.store(*this); }
};

template <class Record> Output<Record> output(const Remote<Record>& record) { return Output<Record>(record); }
template <class Record> void assign(Record& to, const Remote<Record>& from) { from.load(to); }
template <class Record> void assign(const Remote<Record>& to, const Record& from) { to.store(from); }

template <class Struct>
struct Uniform {
    double fields[sizeof(Struct) / sizeof(Real)];
    __forceinline__ operator Struct() const {
        Struct spread;
        for (unsigned k = 0; k < sizeof fields / 8; ++k) ((Real*)&spread)[k] = fields[k];
        return spread;
    }
};
