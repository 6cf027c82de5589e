// Applies a traced function to every item of a batch. "traced.h" defines `apply`, which reads item `index` of each
// input and puts result r at r * count in `out`.
#include "common/team.cuh"
#include "common/operand.cuh"

struct Inputs {
    Batch batch;
    Operand operand[INPUTS];

    template <class Stored>
    __device__ Real array(int which, Index index) const {
        return read<Stored>(batch.locate(operand[which], index));
    }

    // A scalar input is passed as the bits of its operand's address.
    __device__ double number(int which) const { return __longlong_as_double((long long)operand[which].base); }
};

#include "traced.h"

extern "C" __global__ void __launch_bounds__(THREADS)
    elementwise(const __grid_constant__ Inputs inputs, long long count, double* out) {
    const Job<Team<1, 1>> job(blockIdx.x, count);
    if (job.stores) apply(inputs, job.index, count, Doubles(out, job.index));
}
