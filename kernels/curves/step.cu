// One step of each search, from the sums of a pass over all the rows of its model.
#include "curves/step.cuh"

struct Workspace {
    Search search;
    Linear trial;
    Stepper stepper;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    step(Records<Search> searches, Records<Linear> sums, long long count, const Uniform<Control> given, double* overflow) {
    const Job<Solo> job(blockIdx.x, count);
    if (!job.stores) return;
    Workspace& work = scratch<Solo, Workspace>(shared, overflow, blockIdx.x);
    assign(work.search, searches[job.index]), assign(work.trial, sums[job.index]);
    Data& data = work.search.linear.data;
    only_for(work.search.progress.passes == 0, data, [&] { data = work.trial.data; });
    work.stepper.advance(work.search, work.trial, given, true);
    assign(searches[job.index], work.search);
}
