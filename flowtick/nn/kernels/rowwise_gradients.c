/* The gradients of rowwise.c's activations. Those of weights and tables are left to plain PyTorch. */
#include "rowwise.c"

/* Turns `g`, the gradient of the RMS norm of y, into that of y. */
static inline void through_rms(const float *restrict y, float *restrict g, int64_t n, float epsilon) {
    float squares = 0, along = 0;
#pragma omp simd reduction(+ : squares, along)
    for (int64_t i = 0; i < n; i++) {
        squares += y[i] * y[i];
        along += g[i] * y[i];
    }
    float inverse = 1 / sqrtf(squares / n + epsilon), share = along / n * inverse * inverse;
    for (int64_t i = 0; i < n; i++) g[i] = inverse * (g[i] - y[i] * share);
}

void norm_gradient(const number *input, const float *scale, const number *gradient, const int64_t *rows, number *out,
                   int64_t stride, int64_t tokens, int64_t width, int64_t centred, float offset, float epsilon) {
#pragma omp parallel for schedule(static) if (tokens * width > PARALLEL_FROM)
    for (int64_t t = 0; t < tokens; t++) {
        float y[width], g[width];
        int64_t at = rows ? rows[t] * stride : 0;
        for (int64_t i = 0; i < width; i++) {
            y[i] = widen(input[t * width + i]);
            g[i] = widen(gradient[t * width + i]) * (scale ? offset + scale[at + i] : 1);
        }
        if (centred) {
            float mean = sum(y, width) / width, mean_gradient = sum(g, width) / width;
            for (int64_t i = 0; i < width; i++) {
                y[i] -= mean;
                g[i] -= mean_gradient;
            }
        }
        through_rms(y, g, width, epsilon);
        write_row(g, out + t * width, width);
    }
}

/* Of GELU's tanh form, or else SiLU. `multiplier` and its gradient may be null. */
void activate_gradient(const number *input, const number *multiplier, const number *gradient, number *out,
                       number *multiplier_out, int64_t stride, int64_t multiplier_stride, int64_t tokens, int64_t width,
                       int64_t kind) {
    float linear = kind == GELU_TANH ? GELU_LINEAR : 1, cubic = kind == GELU_TANH ? GELU_CUBIC : 0;
#pragma omp parallel for schedule(static) if (tokens * width > PARALLEL_FROM)
    for (int64_t t = 0; t < tokens; t++) {
        float gates[width], g[width];
        const number *x = input + t * stride;
        for (int64_t i = 0; i < width; i++) {
            float y = widen(x[i]);
            gates[i] = 1 / (1 + exponential(-y * FMA(y * y, cubic, linear)));
            g[i] = widen(gradient[t * width + i]);
        }
        if (multiplier)
            for (int64_t i = 0; i < width; i++) {
                multiplier_out[t * width + i] = narrow(g[i] * widen(x[i]) * gates[i]);
                g[i] *= widen(multiplier[t * multiplier_stride + i]);
            }
        for (int64_t i = 0; i < width; i++) {
            float y = widen(x[i]), gate = gates[i];
            out[t * width + i] = narrow(g[i] * (gate + y * gate * (1 - gate) * FMA(y * y, 3 * cubic, linear)));
        }
    }
}

void rotate_gradient(const number *input, const float *weight, const float *rope, const int64_t *slots,
                     const number *gradient, number *out, int64_t stride, int64_t tokens, int64_t heads,
                     int64_t head_dim, float epsilon) {
#pragma omp parallel for schedule(static) if (tokens * heads * head_dim > PARALLEL_FROM)
    for (int64_t t = 0; t < tokens; t++) {
        int64_t width = heads * head_dim;
        float room[width], g[width];
        const float *x = read_row(input + t * stride, room, width);
        for (int64_t i = 0; i < width; i++) g[i] = widen(gradient[(slots ? slots[t] : t) * width + i]);
        for (int64_t at = 0; at < width; at += head_dim) {
            for (int64_t i = 0; rope && i < head_dim; i += 2) {
                float a = g[at + i], b = g[at + i + 1], cos = rope[t * head_dim + i], sin = rope[t * head_dim + i + 1];
                g[at + i] = a * cos + b * sin;
                g[at + i + 1] = b * cos - a * sin;
            }
            if (!weight) continue;
            for (int64_t i = 0; i < head_dim; i++) g[at + i] *= weight[i];
            through_rms(x + at, g + at, head_dim, epsilon);
        }
        write_row(g, out + t * width, width);
    }
}
