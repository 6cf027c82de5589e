// Where a thread has one job, it reads its rows in place.
#include "least_squares/source.cuh"

using Segment = Source;
