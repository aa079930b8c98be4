/* The type of a build's tensors. NUMBER_BYTES is 4 for fp32, 2 for bf16, and 1 for int8. */
#include <stdint.h>
#include <string.h>

#if NUMBER_BYTES == 2
typedef uint16_t number;

static inline float widen(number x) {
    union { uint32_t bits; float real; } wide = {(uint32_t)x << 16};
    return wide.real;
}

/* To the nearest, and at a tie to even. */
static inline number narrow(float x) {
    union { float real; uint32_t bits; } wide = {x};
    return (x == x ? wide.bits + 0x7FFF + (wide.bits >> 16 & 1) : 0x7FC00000) >> 16;
}
#else
#if NUMBER_BYTES == 4
typedef float number;
#else
typedef int8_t number;
#endif
#define widen(x) (x)
#define narrow(x) (x)
#endif

/* A row in fp32: itself, or a copy in `room`. */
static inline const float *read_row(const number *restrict x, float *restrict room, int64_t n) {
    if (NUMBER_BYTES == 4) return (const float *)x;
#pragma omp simd
    for (int64_t i = 0; i < n; i++) room[i] = widen(x[i]);
    return room;
}

static inline void write_row(const float *restrict x, number *restrict y, int64_t n) {
#pragma omp simd
    for (int64_t i = 0; i < n; i++) y[i] = narrow(x[i]);
}
