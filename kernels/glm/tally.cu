// Counts what a direction does to the rows of each segment, for the proof of separation (see _glm/separation.py).
#include "least_squares/rows.cuh"
#include "common/scratch.cuh"
#include "traced.h"

struct Direction { Real at[P]; };
struct Counts { Real separating, opposing, lost[P], faint[P]; };

extern "C" __global__ void __launch_bounds__(THREADS)
    tally(const __grid_constant__ Rows rows, Records<const Direction> directions, Records<Counts> tallies) {
    const Job<TallyTeam> job(blockIdx.x, rows.count * rows.segments);
    const Index item = job.index % rows.count, part = job.index / rows.count;
    const Segment segment = Segment::of(rows, item, part, shared);
    const Direction& direction = directions[item];
    Counts own = {};
    for (int i = TallyTeam::lane(); i < greatest_of(segment.length); i += TallyTeam::SIZE) {
        segment.stage(i);
        Real change = 0, size = 0;
        for (int j = 0; j < P; ++j) {
            const Real term = segment.entry(i, j) * direction.at[j];
            change += term, size += fabs(term);
        }
        Real effect = effect_on_row(change, size, segment.response(i), segment.weight(i), segment.known(i));
        set(i >= segment.length, effect, UNMOVED);
        if (!any(effect != UNMOVED)) continue;
        own.separating += one_if(effect == SEPARATING), own.opposing += one_if(effect == OPPOSING);
        for (int j = 0; j < P; ++j) {
            const Real term = fabs(segment.entry(i, j) * direction.at[j]);
            own.lost[j] += one_if(is_lost(term, change, size, effect)), own.faint[j] += faintness(term, size, effect);
        }
    }
    auto&& result = output(tallies[item * rows.segments + part]);
    for (int k = 0; k < FIELDS_OF<Counts>; ++k) {
        const Real total = TallyTeam::sum(((const Real*)&own)[k]);
        if (job.stores && TallyTeam::lane() == 0) ((Real*)(Counts*)&result)[k] = total;
    }
}
