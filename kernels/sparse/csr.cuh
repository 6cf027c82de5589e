// A matrix in compressed rows.
#include "config.h"

template <class Stored>
struct Csr {
    const Stored* data;
    const ColumnIndex* indices;
    const Start* indptr;
    long long rows, columns;
};
