// Where a thread has one job, it reads its rows in place.
#include "source.cuh"

using Segment = Source;
