// The numbers that a thread computes with. Here a thread has one job, and they are scalars. On the CPU a thread takes
// a pack of jobs, one in each lane of its vectors: see common/pack/real.cuh, which has the same names.
//
// So code that serves both never branches on a Flag. It enters a branch if `any` job needs it, and changes values there
// by `set` or by `flag ? a : b`, which the GPU's compiler reduces to the plain branch.

constexpr int PACK = 1;

using Real = double;
using Flag = bool;
using Whole = int;
using Bits = unsigned;
using Index = long long;
using Address = const char*;

__device__ inline bool any(bool flag) { return flag; }
__device__ inline bool all(bool flag) { return flag; }
__device__ inline Real one_if(Flag flag) { return flag; }
__device__ inline Bits bit_if(Flag flag, int place) { return unsigned(flag) << place; }
template <class Integer> __device__ Real real(Integer whole) { return whole; }
__device__ inline Whole truncated(Real value) { return int(value); }
__device__ inline Whole bits_set(Bits bits) { return __popc(bits); }

// The lane indices 0, ..., PACK - 1 of a pack.
__device__ inline Index places() { return 0; }
template <class T> __device__ T nth(T value, int) { return value; }
template <class T> __device__ T least_of(T value) { return value; }
template <class T> __device__ T greatest_of(T value) { return value; }

// A monotone function of |value| that is 0 only for zero. It uses integer units, to spare the floating-point pipeline.
__device__ inline Bits magnitude_bits(Real value) {
    return (__double2hiint(value) & 0x7fffffff) | min(unsigned(__double2loint(value)), 1u);
}

// Scales a positive normal number into [1, 2), and returns its former binary exponent.
__device__ inline Whole take_exponent(Real& value) {
    const int high = __double2hiint(value);
    value = __hiloint2double((high & 0xfffff) | 0x3ff00000, __double2loint(value));
    return (high >> 20) - 1023;
}

// Lets `change` alter `state`, a struct of Reals, for the jobs that are flagged.
template <class State, class Change>
__device__ __forceinline__ void only_for(Flag when, State&, Change change) {
    if (when) change();
}

template <class Stored>
__device__ double widen(Stored value) { return value; }

#ifdef __CUDA_ARCH__
// CuPy compiles with -ftz, under which a plain conversion would take a subnormal float for zero.
__device__ inline double widen(float value) {
    double wide;
    asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(value));
    return wide;
}
#endif

__device__ inline Address address(const void* base, Index bytes) { return (const char*)base + bytes; }

// An entry of an array that no kernel is writing.
template <class Stored>
__device__ Real read(Address at) { return widen(__ldg((const Stored*)at)); }

template <class Stored>
__device__ Real read_if(Flag when, Address at) { return when ? read<Stored>(at) : 0; }

// Reads `length` entries, `step` bytes apart, distributed cyclically over the team's lanes and padded with zeros.
template <class Team, class Stored, int T>
__device__ __forceinline__ void read_turns(Real (&to)[T], Address from, long long step, int length) {
#pragma unroll
    for (int t = 0; t < T; ++t) {
        const int i = t * Team::SIZE + Team::lane();
        to[t] = read_if<Stored>(i < length, from + i * step);
    }
}

__device__ inline Index read_index(Address at) { return __ldg((const long long*)at); }

template <class T>
__device__ Index whole_at(const T* array, Index index) { return array[index]; }

// Doubles in memory, of which each job has its own from `start` on.
struct Doubles {
    double* start;
    __device__ Doubles(double* array, Index index) : start(array + index) {}
    __device__ Real get(long long at) const { return start[at]; }
    __device__ void put(long long at, Real value) const { start[at] = value; }
};

// An array of records in memory. A record is a struct of Reals.
template <class Record> using Records = Record*;

template <class Record>
__device__ Real field_of(const Record& record, int field) { return ((const double*)&record)[field]; }

// A record in memory, to be filled while the result of this call lives.
template <class Record>
__device__ Record& output(Record& record) { return record; }

template <class Record>
__device__ void assign(Record& to, const Record& from) { to = from; }

// A kernel's argument that is a struct of Reals, the same for all jobs.
template <class Struct> using Uniform = Struct;
