/* The CPU forms of plain.py's row-wise functions. Each reads its rows once, computes in fp32, and rounds at the end. */
#include "vectors.h"

/* Below this many numbers, waking the other threads costs more than it saves. */
#define PARALLEL_FROM 16384
/* GELU's tanh form is x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x^2)), since (1 + tanh(u)) / 2 = sigmoid(2u). */
#define GELU_LINEAR 1.59576912f
#define GELU_CUBIC 0.0713548163f

/* In the order of ACTIVATIONS in plain.py. */
enum { GELU_TANH, SILU, GELU, TANH };

static inline __attribute__((always_inline)) float activated(float x, const int kind) {
    if (kind == GELU_TANH) return x / (1 + exponential(-x * FMA(x * x, GELU_CUBIC, GELU_LINEAR)));
    if (kind == SILU) return x / (1 + exponential(-x));
    return kind == GELU ? x * (1 + erf(x * M_SQRT1_2)) / 2 : tanh(x);
}

static inline __attribute__((always_inline)) void activate_row(const number *restrict x, const number *restrict multiplier,
                                                               number *restrict y, int64_t width, const int kind) {
    if (multiplier)
        for (int64_t i = 0; i < width; i++) y[i] = narrow(activated(widen(x[i]), kind) * widen(multiplier[i]));
    else
        for (int64_t i = 0; i < width; i++) y[i] = narrow(activated(widen(x[i]), kind));
}

void activate(const number *input, const number *multiplier, number *out, int64_t stride, int64_t multiplier_stride,
              int64_t tokens, int64_t width, int64_t kind) {
#pragma omp parallel for schedule(static) if (tokens * width > PARALLEL_FROM)
    for (int64_t t = 0; t < tokens; t++) {
        const number *x = input + t * stride, *own = multiplier ? multiplier + t * multiplier_stride : 0;
        if (kind == GELU_TANH) activate_row(x, own, out + t * width, width, GELU_TANH);
        else if (kind == SILU) activate_row(x, own, out + t * width, width, SILU);
        else activate_row(x, own, out + t * width, width, kind);
    }
}

/* `scale`, `shift` and `rows` may be null. Both tables have rows that are `stride` apart. */
void norm(const number *input, const float *scale, const float *shift, const int64_t *rows, number *out, int64_t stride,
          int64_t tokens, int64_t width, int64_t centred, float offset, float epsilon) {
#pragma omp parallel for schedule(static) if (tokens * width > PARALLEL_FROM)
    for (int64_t t = 0; t < tokens; t++) {
        float room[width];
        const float *restrict x = read_row(input + t * width, room, width);
        number *restrict y = out + t * width;
        int64_t at = rows ? rows[t] * stride : 0;
        float mean = centred ? sum(x, width) / width : 0;
        float inverse = 1 / sqrtf(squared_distance(x, mean, width) / width + epsilon);
        for (int64_t i = 0; i < width; i++) {
            float normed = (x[i] - mean) * inverse;
            if (scale) normed *= offset + scale[at + i];
            y[i] = narrow(shift ? normed + shift[at + i] : normed);
        }
    }
}

/* `input` may be null. */
void add_gated(const number *input, const number *update, const float *gate, const int64_t *rows, number *out,
               int64_t stride, int64_t tokens, int64_t width) {
#pragma omp parallel for schedule(static) if (tokens * width > PARALLEL_FROM)
    for (int64_t t = 0; t < tokens; t++) {
        const float *restrict own = gate + rows[t] * stride;
        number *restrict y = out + t * width;
        for (int64_t i = 0; i < width; i++)
            y[i] = narrow((input ? widen(input[t * width + i]) : 0) + own[i] * widen(update[t * width + i]));
    }
}

/* `weight`, `rope` and `slots` may be null. */
void rotate(const number *input, const float *weight, const float *rope, const int64_t *slots, number *out,
            int64_t stride, int64_t tokens, int64_t heads, int64_t head_dim, float epsilon) {
#pragma omp parallel for schedule(static) if (tokens * heads * head_dim > PARALLEL_FROM)
    for (int64_t t = 0; t < tokens; t++) {
        int64_t width = heads * head_dim;
        float room[width], y[width];
        const float *restrict x = read_row(input + t * stride, room, width);
        for (int64_t at = 0; at < width; at += head_dim) {
            float inverse = weight ? 1 / sqrtf(squared_distance(x + at, 0, head_dim) / head_dim + epsilon) : 1;
            for (int64_t i = 0; i < head_dim; i++) y[at + i] = weight ? x[at + i] * inverse * weight[i] : x[at + i];
        }
        for (int64_t at = 0; rope && at < width; at += head_dim) {
            const float *restrict turn = rope + t * head_dim;
            for (int64_t i = 0; i < head_dim; i += 2) {
                float a = y[at + i], b = y[at + i + 1];
                /* Spelt out: GCC fuses a complex product's terms in the loop's body, and not in its remainder. */
                y[at + i] = FMA(a, turn[i], -(b * turn[i + 1]));
                y[at + i + 1] = FMA(a, turn[i + 1], b * turn[i]);
            }
        }
        write_row(y, out + (slots ? slots[t] : t) * width, width);
    }
}
