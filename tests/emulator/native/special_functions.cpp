// Functions that CUDA has and the C library lacks. Working in long double leaves them accurate to an ulp or so.
#include <cmath>

namespace {
const long double root_pi = sqrtl(M_PIl), root_two = sqrtl(2);
}

extern "C" double erfcx(double argument) {
    const long double x = argument;
    if (x < 12) return expl(x * x) * erfcl(x);
    long double sum = 1, term = 1;  // the asymptotic series
    for (int k = 1; k <= 20; k++) sum += term *= -(2 * k - 1) / (2 * x * x);
    return sum / (x * root_pi);
}

extern "C" double normcdfinv(double p) {
    if (!(p >= 0 && p <= 1)) return NAN;
    if (p > 0.5) return -normcdfinv(1 - p);
    if (p == 0.5) return 0;
    if (p == 0) return -INFINITY;
    // Newton's method on log(cdf), which is concave: from a start on the left it rises straight to the root.
    long double x = -sqrtl(-2 * logl(p));
    for (int step = 0; step < 12; step++) {
        const long double cdf = erfcl(-x / root_two) / 2, density = expl(-x * x / 2) / (root_two * root_pi);
        // Near the median, cdf - p would cancel.
        const long double excess = p > 0.25 ? erfl(x / root_two) / 2 + (0.5L - p) : cdf - p;
        x -= log1pl(excess / p) * cdf / density;
    }
    return x;
}
