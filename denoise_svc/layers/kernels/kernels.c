/* The fp32 CPU forms of the functions in plain.py: each reads its rows once, while they are in cache.
 * Built without fast-math, so every sum runs in the order written here, whatever the vector width. */
#include <math.h>
#include <stdint.h>
#include <string.h>

#define LANES 16
#define EPSILON 1e-6f
/* Below this many numbers, waking the other threads costs more than it saves. */
#define PARALLEL_FROM 16384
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

/* x / (1 + e^-t), to about two units in the last place. Unlike a call to expf, this vectorises. */
static inline float gated(float x, float t) {
    float y = t < -87 ? 87 : t > 87 ? -87 : -t;
    /* e^y = 2^n e^r. Adding 1.5 * 2^23 rounds to a whole number, and leaves it in the low bits. */
    union { float real; uint32_t bits; } power = {FMA(y, 1.44269504f, 12582912.0f)};
    float n = power.real - 12582912.0f, r = FMA(n, 2.12194440e-4f, FMA(n, -0.693359375f, y)), r2 = r * r;
    float tail = FMA(r2, FMA(r2, 1.f / 720, FMA(r, 1.f / 120, 1.f / 24)), FMA(r, 1.f / 6, 1.f / 2));
    power.bits = (power.bits + 127) << 23;
    return x / FMA(FMA(r2, tail, 1 + r), power.real, 1);
}

void gelu(float *x, int64_t count) {
#pragma omp parallel for simd schedule(static) if (parallel : count > PARALLEL_FROM)
    for (int64_t i = 0; i < count; i++) x[i] = gated(x[i], x[i] * FMA(x[i] * x[i], 0.0713548163f, 1.59576912f));
}

/* `update` and `gate` may both be null. gate, shift and scale are columns of one table, of row length `stride`. */
void modulate(float *stream, const float *update, const float *gate, const float *shift, const float *scale,
              const int64_t *rows, float *out, int64_t stride, int64_t tokens, int64_t width) {
#pragma omp parallel for schedule(static) if (tokens * width > PARALLEL_FROM)
    for (int64_t t = 0; t < tokens; t++) {
        float *restrict x = stream + t * width, *restrict y = out + t * width;
        int64_t at = rows[t] * stride;
        if (update)
            for (int64_t i = 0; i < width; i++) x[i] += gate[at + i] * update[t * width + i];
        float mean = sum(x, width) / width;
        float inverse = 1 / sqrtf(squared_distance(x, mean, width) / width + EPSILON);
        for (int64_t i = 0; i < width; i++) y[i] = (x[i] - mean) * inverse * (1 + scale[at + i]) + shift[at + i];
    }
}

void norm_rope_scatter(const float *qkv, const float *norms, const float *rope, const int64_t *slots, float *joint,
                       int64_t joint_tokens, int64_t tokens, int64_t heads, int64_t head_dim) {
    int64_t width = heads * head_dim;
#pragma omp parallel for schedule(static) if (tokens * width > PARALLEL_FROM)
    for (int64_t t = 0; t < tokens; t++) {
        const float *restrict x = qkv + t * 3 * width, *restrict turn = rope + t * head_dim;
        for (int64_t head = 0; head < 2 * heads; head++, x += head_dim) {
            float *restrict y = joint + (head / heads * joint_tokens + slots[t]) * width + head % heads * head_dim;
            const float *weight = norms + (head < heads ? 0 : head_dim);
            float inverse = 1 / sqrtf(squared_distance(x, 0, head_dim) / head_dim + EPSILON);
            for (int64_t i = 0; i < head_dim; i += 2) {
                float a = x[i] * inverse * weight[i], b = x[i + 1] * inverse * weight[i + 1];
                y[i] = a * turn[i] - b * turn[i + 1];
                y[i + 1] = a * turn[i + 1] + b * turn[i];
            }
        }
        memcpy(joint + (2 * joint_tokens + slots[t]) * width, x, width * sizeof(float));
    }
}

void normalize(const float *pixels, const float *gain, float *out, int64_t count, int64_t channels) {
#pragma omp parallel for schedule(static) if (count * channels > PARALLEL_FROM)
    for (int64_t p = 0; p < count; p++) {
        const float *restrict x = pixels + p * channels;
        float length = sqrtf(squared_distance(x, 0, channels));
        float inverse = 1 / (length < 1e-12f ? 1e-12f : length);
        for (int64_t i = 0; i < channels; i++) out[p * channels + i] = x[i] * inverse * gain[i];
    }
}
