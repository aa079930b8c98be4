/* Sums and exponentials in one fixed order. The build has no fast-math, so the bits depend on no vector width. */
#include <math.h>

#include "numbers.h"

#define LANES 16
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define PARTS(whole, part) (((whole) + (part) - 1) / (part))

#ifdef FP_FAST_FMAF
#define FMA fmaf
#else
#define FMA(a, b, c) ((a) * (b) + (c))
#endif

static inline float fold(float *lanes) {
    for (int j = 0; j < 8; j++) lanes[j] += lanes[j + 8];
    for (int j = 0; j < 4; j++) lanes[j] += lanes[j + 4];
    return (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]);
}

static inline float sum(const float *x, int64_t n) {
    float lanes[LANES] = {0};
    int64_t i = 0;
    for (; i + LANES <= n; i += LANES) {
#pragma omp simd
        for (int j = 0; j < LANES; j++) lanes[j] += x[i + j];
    }
    float total = fold(lanes);
    for (; i < n; i++) total += x[i];
    return total;
}

static inline float squared_distance(const float *x, float centre, int64_t n) {
    float lanes[LANES] = {0};
    int64_t i = 0;
    for (; i + LANES <= n; i += LANES) {
#pragma omp simd
        for (int j = 0; j < LANES; j++) lanes[j] += (x[i + j] - centre) * (x[i + j] - centre);
    }
    float total = fold(lanes);
    for (; i < n; i++) total += (x[i] - centre) * (x[i] - centre);
    return total;
}

/* e^y, to about two units in the last place. Unlike a call to expf, this vectorises.
 * y is held within 60 of zero, which keeps later products out of the slow subnormal range. */
static inline float exponential(float y) {
    y = y < -60 ? -60 : y > 60 ? 60 : y;
    /* e^y = 2^n e^r. Adding 1.5 * 2^23 rounds to a whole number, and leaves it in the low bits. */
    union { float real; uint32_t bits; } power = {FMA(y, 1.44269504f, 12582912.0f)};
    float n = power.real - 12582912.0f;
    float r = FMA(n, 2.12194440e-4f, FMA(n, -0.693359375f, y));
    float r2 = r * r;
    float tail = FMA(r2, FMA(r2, 1.f / 720, FMA(r, 1.f / 120, 1.f / 24)), FMA(r, 1.f / 6, 1.f / 2));
    power.bits = (power.bits + 127) << 23;
    return FMA(r2, tail, 1 + r) * power.real;
}
