// A matrix in compressed sparse rows. The launcher defines the index types ColumnIndex and Start.
#include "config.h"

template <class Stored>
struct Csr {
    const Stored* data;
    const ColumnIndex* indices;
    const Start* indptr;
    long long rows, columns;
};
