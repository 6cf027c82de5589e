// A Segment is a range of one model's rows. A thread with one job reads them in place; pack/segment.cuh replaces this
// file where a thread has a SIMD vector of jobs.
#include "least_squares/source.cuh"

using Segment = Source;
