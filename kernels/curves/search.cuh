// The records of CurveSchemas, in gpuaurora/_curves/state.py. "traced.h" holds the model and the decisions.
#include "least_squares/tsqr.cuh"
#include "traced.h"

constexpr int PAIRS = P * (P + 1) / 2;

struct Linear {
    Triangle triangle;
    Real curvature[PAIRS];
    Data data;
    Real deviance, fitted;
};

struct Search {
    Real point[P], base[P], arrival[P], lower[P], upper[P], scale[P], dropped[P];
    Linear linear;
    Progress progress;
};
