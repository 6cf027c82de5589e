// Upper triangles are packed row by row: entry (i, j) of one that is `width` wide is at row_start(width, i) + j.

__device__ constexpr int row_start(int width, int i) { return (2 * width - i - 1) * i >> 1; }
