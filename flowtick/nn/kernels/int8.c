/* What comes before and after an int8 matmul, with the bits of int8.py. */
#include "matmul.c"

#define LARGEST_GROUP 256
/* Adding this rounds to a whole number, at a tie to even, and leaves it in the low bits. */
#define ROUNDER 12582912.0f
/* Columns that `finish` takes at a time: whole groups, for which a LoRA's packed factor stays in cache. */
#define FINISHED_COLUMNS 512

typedef union { float real; int32_t bits; } Float;

#define GROUP_VECTORS (LARGEST_GROUP / VECTOR)

/* The numbers whose places differ from those of `x[at]` in one bit. */
static inline __attribute__((always_inline)) vector partners(const vector *x, const int at, const int bit) {
    if (bit >= VECTOR) return x[at ^ bit / VECTOR];
    vector moved;
#pragma GCC unroll 16
    for (int i = 0; i < VECTOR; i++) moved[i] = x[at][i ^ bit];
    return moved;
}

/* One factor of the Hadamard matrix, on a whole group in registers. */
static inline __attribute__((always_inline)) void mix(vector *x, const int stride) {
    vector pairs[GROUP_VECTORS];
#pragma GCC unroll 64
    for (int at = 0; at < GROUP_VECTORS; at++) pairs[at] = x[at] + partners(x, at, stride);
#pragma GCC unroll 64
    for (int at = 0; at < GROUP_VECTORS; at++) x[at] = pairs[at] + partners(pairs, at, 2 * stride) - (x[at] + x[at]);
}

static void rotate_groups(float *x, int64_t width, int64_t group) {
    for (int64_t left = 0; group == LARGEST_GROUP && left < width; left += LARGEST_GROUP) {
        vector own[GROUP_VECTORS], *whole = (vector *)(x + left);
#pragma GCC unroll 64
        for (int at = 0; at < GROUP_VECTORS; at++) own[at] = whole[at];
        mix(own, 64);
        mix(own, 16);
        mix(own, 4);
        mix(own, 1);
#pragma GCC unroll 64
        for (int at = 0; at < GROUP_VECTORS; at++) whole[at] = own[at];
    }
    for (int64_t stride = group / 4; group < LARGEST_GROUP && stride; stride /= 4)
        for (float *first = x; first < x + width; first += 4 * stride)
            for (float *at = first; at < first + stride; at++) {
                float total = (at[0] + at[stride]) + (at[2 * stride] + at[3 * stride]);
                for (int i = 0; i < 4; i++) at[i * stride] = total - 2 * at[i * stride];
            }
}

/* `factors` may be null. A row's scale is its largest magnitude, or else `least`, times `step`. */
void quantize(const number *input, const float *factors, int8_t *integers, float *scales, int64_t stride, int64_t rows,
              int64_t width, int64_t group, float step, float least) {
#pragma omp parallel for schedule(static) if (rows * width > PARALLEL_FROM / 4)
    for (int64_t r = 0; r < rows; r++) {
        float y[width] __attribute__((aligned(64)));
        const number *restrict x = input + r * stride;
        /* As whole numbers, magnitudes keep their order, and NaN is the largest. */
        int32_t bits = (Float){least}.bits;
        for (int64_t left = 0; left < width; left += LARGEST_GROUP) {
            int64_t right = MIN(left + LARGEST_GROUP, width);
            for (int64_t i = left; i < right; i += 64 / NUMBER_BYTES) __builtin_prefetch(x + i + 4 * LARGEST_GROUP);
#pragma omp simd
            for (int64_t i = left; i < right; i++) y[i] = widen(x[i]);
            if (factors) {
#pragma omp simd
                for (int64_t i = left; i < right; i++) y[i] *= factors[i];
            }
            rotate_groups(y + left, right - left, group);
        }
#pragma omp simd reduction(max : bits)
        for (int64_t i = 0; i < width; i++) {
            int32_t magnitude = ((const word *)y)[i] & INT32_MAX;
            bits = magnitude > bits ? magnitude : bits;
        }
        float largest = (Float){.bits = bits}.real, inverse = 127 / largest;
        scales[r] = largest * step;
        int8_t *restrict own = integers + r * width;
#pragma omp simd
        for (int64_t i = 0; i < width; i++) own[i] = (int32_t)((y[i] * inverse + ROUNDER) - ROUNDER);
    }
}

/* out = rotated(sums * row_scales * column_scales + bias) + the LoRA's matmul. Only the first two are never null. */
typedef struct {
    const int32_t *sums;
    const float *row_scales, *column_scales, *bias;
    number *out;
    int64_t group;
    Matmul lora;
} Finish;

static void scale_row(const Finish *f, int64_t row, int64_t left, int64_t columns, float *restrict y) {
    const int32_t *restrict sums = f->sums + row * f->lora.outputs + left;
    float scale = f->row_scales[row];
    for (int64_t i = 0; i < columns; i += LINE) __builtin_prefetch(sums + TILE_ROWS * f->lora.outputs + i, 0, 2);
    if (f->column_scales && f->bias) {
#pragma omp simd
        for (int64_t i = 0; i < columns; i++) y[i] = sums[i] * scale * f->column_scales[left + i] + f->bias[left + i];
    } else if (f->column_scales) {
#pragma omp simd
        for (int64_t i = 0; i < columns; i++) y[i] = sums[i] * scale * f->column_scales[left + i];
    } else {
#pragma omp simd
        for (int64_t i = 0; i < columns; i++) y[i] = sums[i] * scale;
    }
    rotate_groups(y, columns, f->group);
}

static void finish_block(const Finish *f, int64_t top, int64_t bottom, int64_t left) {
    const Matmul *lora = &f->lora;
    word block[FINISHED_COLUMNS * DEPTH] __attribute__((aligned(64)));
    word hidden[TILE] __attribute__((aligned(64)));
    float y[TILE_ROWS][FINISHED_COLUMNS + LINE] __attribute__((aligned(64))) = {0};
    int64_t columns = MIN(FINISHED_COLUMNS, lora->outputs - left);
    Tile tile = {.rows = hidden, .next_rows = hidden, .next_weights = hidden, .depth = words_for(lora->inputs)};
    tile.start_stride = tile.stride = FINISHED_COLUMNS + LINE;
    if (lora->x) pack_weights(lora, lora->weights + left * lora->output_stride, columns, lora->inputs, block);
    for (int64_t t = top; t < bottom; t++) {
        int64_t first = t * TILE_ROWS, height = MIN(TILE_ROWS, lora->rows - first);
        for (int64_t r = 0; r < height; r++) scale_row(f, first + r, left, columns, y[r]);
        if (lora->x) pack_rows(lora, t, 0, hidden);
        for (int64_t c = 0; lora->x && c < columns; c += PANEL) {
            tile.weights = block + c * tile.depth;
            tile.start = tile.y = y[0] + c;
            multiply_rows(tile, height);
        }
        for (int64_t r = 0; r < height; r++) write_row(y[r], f->out + (first + r) * lora->outputs + left, columns);
    }
}

/* The LoRA's rank is at most DEPTH. */
void finish(const int32_t *sums, const float *row_scales, const float *column_scales, const float *bias,
            const number *hidden, const number *up, number *out, int64_t rows, int64_t outputs, int64_t group,
            int64_t rank, int64_t output_stride, int64_t input_stride, float scaling) {
    Finish f = {sums, row_scales, column_scales, bias, out, group};
    f.lora = (Matmul){.x = hidden, .weights = up, .rows = rows, .inputs = rank, .outputs = outputs, .x_stride = rank,
                      .output_stride = output_stride, .input_stride = input_stride, .scale = scaling};
    int64_t tiles = PARTS(rows, TILE_ROWS), blocks = PARTS(outputs, FINISHED_COLUMNS);
    int64_t shares = MIN(omp_get_max_threads(), PARTS(tiles, 16));
#pragma omp parallel for schedule(static) collapse(2) if (rows * outputs > PARALLEL_FROM / 4)
    for (int64_t share = 0; share < shares; share++)
        for (int64_t block = 0; block < blocks; block++)
            finish_block(&f, tiles * share / shares, tiles * (share + 1) / shares, block * FINISHED_COLUMNS);
}
