/* The matmul. Each output is one chain of fused multiply-adds in fp32 along the inputs, which starts from its bias or
 * from what y held. So its bits depend on neither the other rows, the threads, the blocking nor the vector width.
 * In int8, y holds exact sums in int32 instead.
 * Weights are read where torch keeps them, so a trainer's live parameters run as they are.
 * A word is 32 bits: one input in fp32, or those that one instruction sums into a lane. native.py gives these sizes:
 *   VECTOR         words in a register
 *   PANEL          columns of a tile of sums, which with its TILE_ROWS rows fills the registers
 *   DEPTH          words of a tile's rows that stay in the first-level cache, while
 *   BLOCK_COLUMNS  columns of weights, as deep, pass them from the second */
#include <omp.h>
#include <stdlib.h>

#include "vectors.h"
#ifdef __AVX2__
#include <immintrin.h>
#endif

/* Without an instruction for pairs of bf16, they are widened as they are packed. */
#if NUMBER_BYTES == 2 && !(VECTOR == 16 && defined(__AVX512BF16__))
#define WIDENS 1
typedef float operand;
#define OPERAND widen
#else
#define WIDENS 0
typedef number operand;
#define OPERAND(x) (x)
#endif
/* Inputs in a word, and in DEPTH of them. */
#define PACK ((int64_t)(4 / sizeof(operand)))
#define SPAN (DEPTH * PACK)

/* int8 needs more registers beside its sums. */
#define TILE_ROWS (NUMBER_BYTES == 1 ? 4 : 6)
#define VECTORS (PANEL / VECTOR)
/* Words in a cache line. */
#define LINE 16
/* A line of padding keeps a tile's rows out of each other's cache sets. */
#define ROW (DEPTH + LINE)
#define TILE (TILE_ROWS * ROW)
/* Words in a turn of the inner loop. Weights and rows are padded with zeros to a multiple of it. */
#define UNROLL 4
/* How many words ahead the weights are fetched into the first-level cache. At one line for each word, the processor
 * does that better by itself. */
#define AHEAD 8
#define TASKS_PER_THREAD 4
/* Rows that are packed at a time: enough to pay for packing the weights again, and few enough to stay in cache. */
#define MOST_ROWS 1536
/* Below this many multiplications, waking the other threads costs more than it saves. */
#define PARALLEL_FROM 65536

typedef float vector __attribute__((vector_size(4 * VECTOR), aligned(4), may_alias));
typedef int32_t word __attribute__((may_alias));
typedef word words __attribute__((vector_size(4 * VECTOR)));

static inline vector multiply_add(vector a, vector b, vector sum) {
#if NUMBER_BYTES == 1
    /* Two products are summed in 16 bits. With a's signs moved to b, that is at most 2 * 127 * 127, which fits. */
    __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)a), _mm256_sign_epi8((__m256i)b, (__m256i)a));
    __asm__("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))));
    return sum;
#elif NUMBER_BYTES == 2 && !WIDENS
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#elif VECTOR == 16
    return _mm512_fmadd_ps(a, b, sum);
#elif VECTOR == 8
    /* A tile takes 15 of the 16 registers. Given the intrinsic, GCC then reads the weights again for every row. */
    __asm__("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
#else
    for (int i = 0; i < VECTOR; i++) sum[i] = FMA(a[i], b[i], sum[i]);
    return sum;
#endif
}

/* y = (add ? y : bias) + (scale * x) * weights^T. Strides count numbers. */
typedef struct {
    const number *x, *weights;
    const float *bias;
    float *y;
    int64_t rows, inputs, outputs, x_stride, y_stride;
    /* Of the weights. One of the two is 1. */
    int64_t output_stride, input_stride;
    int64_t add;
    float scale;
    /* All of x in tiles, or null to pack each tile as it is needed. */
    word *packed;
} Matmul;

typedef struct {
    const word *rows, *weights; /* [TILE_ROWS, ROW] and [depth, PANEL] */
    const word *next_rows, *next_weights; /* to fetch meanwhile */
    const float *start; /* what the sums begin from */
    float *y;
    int64_t depth, start_stride, stride;
} Tile;

static inline __attribute__((always_inline)) void multiply(const Tile *tile, const int height) {
    vector sums[TILE_ROWS][VECTORS];
    const word *x = tile->rows;
    const vector *w = (const vector *)tile->weights;
#pragma GCC unroll 6
    for (int r = 0; r < height; r++)
#pragma GCC unroll 4
        for (int v = 0; v < VECTORS; v++) {
            sums[r][v] = *(const vector *)(tile->start + r * tile->start_stride + v * VECTOR);
            __builtin_prefetch(tile->y + r * tile->stride + v * VECTOR + PANEL, 1, 2);
        }
    for (int64_t k = 0; k < tile->depth; k += UNROLL, x += UNROLL, w += UNROLL * VECTORS) {
        __builtin_prefetch(tile->next_weights + k, 0, 1);
        __builtin_prefetch(tile->next_rows + k, 0, 2);
#pragma GCC unroll 4
        for (int turn = 0; turn < UNROLL; turn++) {
            /* The instruction for pairs takes the second input first. In that order, both ways give the same bits. */
            int j = WIDENS ? turn ^ 1 : turn;
#if PANEL > LINE
#pragma GCC unroll 4
            for (int i = 0; i < PANEL; i += LINE) __builtin_prefetch((const word *)w + (AHEAD + j) * PANEL + i);
#endif
#pragma GCC unroll 6
            for (int r = 0; r < height; r++) {
                vector spread = (vector)(x[r * ROW + j] - (words){0});
#pragma GCC unroll 4
                for (int v = 0; v < VECTORS; v++) sums[r][v] = multiply_add(spread, w[j * VECTORS + v], sums[r][v]);
            }
        }
    }
#pragma GCC unroll 6
    for (int r = 0; r < height; r++)
#pragma GCC unroll 4
        for (int v = 0; v < VECTORS; v++) *(vector *)(tile->y + r * tile->stride + v * VECTOR) = sums[r][v];
}

static __attribute__((noinline)) void multiply_rows(Tile tile, int64_t height) {
    if (height == TILE_ROWS) return multiply(&tile, TILE_ROWS);
    while (height) {
        int part = MIN(height, 4);
        if (part == 4) multiply(&tile, 4);
        if (part == 3) multiply(&tile, 3);
        if (part == 2) multiply(&tile, 2);
        if (part == 1) multiply(&tile, 1);
        height -= part;
        tile.rows += part * ROW;
        tile.start += part * tile.start_stride;
        tile.y += part * tile.stride;
    }
}

/* A last panel, of which y has only `columns`. */
static void multiply_edge(Tile tile, int64_t height, int64_t columns) {
    float whole[TILE_ROWS][PANEL] = {0}, *y = tile.y;
    int64_t stride = tile.stride;
    for (int64_t r = 0; r < height; r++) memcpy(whole[r], tile.start + r * tile.start_stride, columns * sizeof(float));
    tile.start = tile.y = whole[0];
    tile.start_stride = tile.stride = PANEL;
    multiply_rows(tile, height);
    for (int64_t r = 0; r < height; r++) memcpy(y + r * stride, whole[r], columns * sizeof(float));
}

/* The words that so many inputs take, with their padding. */
static inline int64_t words_for(int64_t inputs) { return PARTS(inputs, PACK * UNROLL) * UNROLL; }

/* Copy and scale the inputs from `first` on of tile `t`'s rows. */
static void pack_rows(const Matmul *m, int64_t t, int64_t first, word *tile) {
    int64_t depth = MIN(SPAN, m->inputs - first);
    float scale = m->scale;
    for (int64_t row = t * TILE_ROWS; row < MIN((t + 1) * TILE_ROWS, m->rows); row++, tile += ROW) {
        const number *restrict x = m->x + row * m->x_stride + first;
        operand *restrict to = (operand *)tile;
        if (scale == 1) {
#pragma omp simd
            for (int64_t k = 0; k < depth; k++) to[k] = OPERAND(x[k]);
        } else {
#pragma omp simd
            for (int64_t k = 0; k < depth; k++) to[k] = OPERAND(narrow(widen(x[k]) * scale));
        }
        memset(to + depth, 0, UNROLL * sizeof(word));
    }
}

#ifdef __AVX2__
static inline __m128 four_words(const number *from) {
    if (!WIDENS) return _mm_loadu_ps((const float *)from);
    return (__m128)_mm_unpacklo_epi16(_mm_setzero_si128(), _mm_loadl_epi64((const __m128i *)from));
}
#endif

/* Eight words of eight outputs, into a panel. */
static inline void transpose(const number *from, int64_t stride, word *to) {
#ifdef __AVX2__
#pragma GCC unroll 2
    for (int half = 0; half < 2; half++, from += 4 * PACK, to += 4 * PANEL) {
        __m256 r[4];
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) r[i] = _mm256_set_m128(four_words(from + (i + 4) * stride), four_words(from + i * stride));
        __m256 a = _mm256_unpacklo_ps(r[0], r[1]), b = _mm256_unpacklo_ps(r[2], r[3]);
        __m256 c = _mm256_unpackhi_ps(r[0], r[1]), d = _mm256_unpackhi_ps(r[2], r[3]);
        _mm256_storeu_ps((float *)to + 0 * PANEL, _mm256_shuffle_ps(a, b, 0x44));
        _mm256_storeu_ps((float *)to + 1 * PANEL, _mm256_shuffle_ps(a, b, 0xEE));
        _mm256_storeu_ps((float *)to + 2 * PANEL, _mm256_shuffle_ps(c, d, 0x44));
        _mm256_storeu_ps((float *)to + 3 * PANEL, _mm256_shuffle_ps(c, d, 0xEE));
    }
#else
    for (int k = 0; k < 8; k++)
        for (int c = 0; c < 8; c++) ((operand *)to)[k * PANEL + c] = OPERAND(from[c * stride + k]);
#endif
}

/* Where a packed block of `height` words holds one input of one column. */
static inline operand *place(word *block, int64_t height, int64_t column, int64_t input) {
    return (operand *)(block + column / PANEL * PANEL * height + input / PACK * PANEL + column % PANEL) + input % PACK;
}

/* From weights that have an output's inputs side by side. */
static void pack_outputs(const number *from, int64_t stride, int64_t columns, int64_t depth, word *to) {
    int64_t height = words_for(depth);
    for (int64_t c = 0; c < columns; c += 8, from += 8 * stride) {
        word *panel = (word *)place(to, height, c, 0);
        int64_t k = 0;
        for (; c + 8 <= columns && (k + 8) * PACK <= depth; k += 8) {
            for (int i = k % LINE / 2; i < k % LINE / 2 + 4; i++) __builtin_prefetch(from + (8 + i) * stride + k * PACK, 0, 2);
            transpose(from + k * PACK, stride, panel + k * PANEL);
        }
        for (k *= PACK; k < depth; k++)
            for (int64_t i = 0; i < MIN(8, columns - c); i++) *place(to, height, c + i, k) = OPERAND(from[i * stride + k]);
    }
}

/* From weights that have an input's outputs side by side. */
static void pack_inputs(const number *from, int64_t stride, int64_t columns, int64_t depth, word *to) {
    int64_t height = words_for(depth);
    for (int64_t k = 0; k < depth; k += PACK, from += PACK * stride) {
        int64_t c = 0;
        for (int j = 0; j < PACK; j++)
            for (c = 0; c < columns; c += 64 / NUMBER_BYTES) __builtin_prefetch(from + (AHEAD + j) * stride + c);
        for (c = 0; c + PANEL <= columns && k + PACK <= depth; c += PANEL) {
            operand *restrict panel = place(to, height, c, k);
#pragma omp simd
            for (int i = 0; i < PANEL; i++)
#pragma GCC unroll 4
                for (int j = 0; j < PACK; j++) panel[i * PACK + j] = OPERAND(from[j * stride + c + i]);
        }
        for (; c < columns; c++)
            for (int j = 0; j < MIN(PACK, depth - k); j++) *place(to, height, c, k + j) = OPERAND(from[j * stride + c]);
    }
}

/* A block of weights as [panels, words, PANEL], padded with zeros. */
static void pack_weights(const Matmul *m, const number *from, int64_t columns, int64_t depth, word *to) {
    if (columns % PANEL || depth % (PACK * UNROLL))
        memset(to, 0, PARTS(columns, PANEL) * PANEL * words_for(depth) * sizeof(word));
    if (m->input_stride == 1) pack_outputs(from, m->output_stride, columns, depth, to);
    else pack_inputs(from, m->input_stride, columns, depth, to);
}

/* Tiles `top` to `bottom`, for the block of columns from `left`. */
static void multiply_block(const Matmul *m, int64_t top, int64_t bottom, int64_t left) {
    static const float zeros[BLOCK_COLUMNS];
    word block[BLOCK_COLUMNS * DEPTH] __attribute__((aligned(64)));
    word own_rows[TILE] __attribute__((aligned(64)));
    int64_t tiles = PARTS(m->rows, TILE_ROWS);
    int64_t columns = MIN(BLOCK_COLUMNS, m->outputs - left);
    const float *bias = m->bias ? m->bias + left : zeros;
    for (int64_t first = 0; first < m->inputs; first += SPAN) {
        int64_t depth = MIN(SPAN, m->inputs - first);
        const number *weights = m->weights + left * m->output_stride + first * m->input_stride;
        pack_weights(m, weights, columns, depth, block);
        int resume = first > 0 || m->add;
        Tile tile = {.depth = words_for(depth), .stride = m->y_stride};
        tile.start_stride = resume ? m->y_stride : 0;
        int64_t fetched = 0;
        for (int64_t t = top; t < bottom; t++) {
            int64_t height = MIN(TILE_ROWS, m->rows - t * TILE_ROWS);
            if (!m->packed) pack_rows(m, t, first, own_rows);
            tile.rows = m->packed ? m->packed + (first / SPAN * tiles + t) * TILE : own_rows;
            for (int64_t c = 0; c < columns; c += PANEL) {
                int64_t next_row = TILE_ROWS + c / PANEL % TILE_ROWS;
                const number *unpacked = m->x + (t * TILE_ROWS + next_row) * m->x_stride + first;
                tile.next_rows = m->packed ? tile.rows + next_row * ROW : (const word *)unpacked;
                int fetches = m->input_stride == 1 && fetched < columns;
                tile.next_weights = fetches ? (const word *)(weights + fetched++ * m->output_stride + SPAN) : tile.rows;
                tile.weights = block + c * tile.depth;
                tile.y = m->y + t * TILE_ROWS * m->y_stride + left + c;
                tile.start = resume ? tile.y : bias + c;
                if (c + PANEL <= columns) multiply_rows(tile, height);
                else multiply_edge(tile, height, columns - c);
            }
        }
    }
}

static void multiply_in_parallel(const Matmul *m) {
    int64_t tiles = PARTS(m->rows, TILE_ROWS), blocks = PARTS(m->outputs, BLOCK_COLUMNS);
    /* Rows are shared out only where the columns would leave threads idle: each share packs the weights again. */
    int64_t threads = omp_get_max_threads();
    int64_t shares = threads == 1 ? 1 : MIN(PARTS(TASKS_PER_THREAD * threads, blocks), PARTS(tiles, 16));
#pragma omp parallel if (m->rows * m->inputs * m->outputs > PARALLEL_FROM)
    {
        if (m->packed) {
#pragma omp for schedule(static)
            for (int64_t t = 0; t < tiles; t++)
                for (int64_t first = 0; first < m->inputs; first += SPAN)
                    pack_rows(m, t, first, m->packed + (first / SPAN * tiles + t) * TILE);
        }
#pragma omp for schedule(dynamic) collapse(2)
        for (int64_t block = 0; block < blocks; block++)
            for (int64_t share = 0; share < shares; share++)
                multiply_block(m, tiles * share / shares, tiles * (share + 1) / shares, block * BLOCK_COLUMNS);
    }
}

/* The words that `matmul` needs as `packed`. One block of columns reads each row once, and packs it as it goes. */
int64_t scratch(int64_t rows, int64_t inputs, int64_t outputs) {
    return outputs > BLOCK_COLUMNS ? PARTS(MIN(rows, MOST_ROWS), TILE_ROWS) * PARTS(inputs, SPAN) * TILE : 0;
}

void matmul(const number *x, const number *weights, const float *bias, float *y, word *packed, int64_t rows,
            int64_t inputs, int64_t outputs, int64_t x_stride, int64_t output_stride, int64_t input_stride,
            int64_t add, float scale) {
    int64_t parts = PARTS(rows, MOST_ROWS);
    for (int64_t part = 0; part < parts; part++) {
        int64_t top = rows * part / parts, bottom = rows * (part + 1) / parts;
        Matmul m = {x + top * x_stride, weights, bias, y + top * outputs, bottom - top, inputs, outputs, x_stride,
                    outputs, output_stride, input_stride, add, scale, packed};
        multiply_in_parallel(&m);
    }
}
