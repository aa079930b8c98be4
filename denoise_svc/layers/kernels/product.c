/* The fp32 matrix product, for x86 with FMA. Each output is one chain of fused multiply-adds along the inputs, from
 * zero, and then the bias: so its bits depend on neither the other rows, the blocking nor the vector width.
 * native.py lays the weights out, and gives these sizes to the build:
 *   VECTOR         floats in a register
 *   PANEL          columns of a tile of sums, which with its TILE_ROWS rows fills the registers
 *   DEPTH          inputs of a tile's rows that stay in the first-level cache, while
 *   BLOCK_COLUMNS  columns of weights, as deep, pass them from the second */
#include <immintrin.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

#define TILE_ROWS 6
#define VECTORS (PANEL / VECTOR)
/* Floats in a cache line. */
#define LINE 16
/* A line of padding keeps a tile's rows out of each other's cache sets. */
#define ROW (DEPTH + LINE)
#define TILE (TILE_ROWS * ROW)
/* Inputs in a turn of the inner loop. Weights and rows are padded with zeros to a multiple of it. */
#define UNROLL 4
/* How many inputs ahead the weights are fetched into the first-level cache. At one line for each input, the processor
 * does that better by itself. */
#define AHEAD 8
#define TASKS_PER_THREAD 4
/* Below this many multiplications, waking the other threads costs more than it saves. */
#define PARALLEL_FROM 65536
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define PARTS(whole, part) (((whole) + (part) - 1) / (part))

typedef float vector __attribute__((vector_size(4 * VECTOR), aligned(4)));

#if VECTOR == 16
#define FMA _mm512_fmadd_ps
#else
/* A tile takes 15 of the 16 registers. Given the intrinsic, GCC then reads the weights again for every row. */
static inline vector fma_in_registers(vector a, vector b, vector sum) {
    __asm__("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}
#define FMA fma_in_registers
#endif

typedef struct {
    const float *x, *weights, *bias;
    float *y, *packed;
    int64_t rows, inputs, outputs, x_stride, y_stride;
    /* If not null, y gains this multiple of the product. */
    const float *scale;
} Product;

typedef struct {
    const float *rows, *weights; /* [TILE_ROWS, ROW] and [depth, PANEL] */
    const float *next_rows, *next_weights; /* to fetch meanwhile */
    const float *bias, *scale;
    float *y;
    int64_t depth, stride;
    /* Whether y holds the sums over earlier inputs. */
    int resume;
} Tile;

static inline __attribute__((always_inline)) void multiply(const Tile *tile, const int height) {
    vector sums[TILE_ROWS][VECTORS];
    const float *x = tile->rows;
    const vector *w = (const vector *)tile->weights;
#pragma GCC unroll 6
    for (int r = 0; r < height; r++)
#pragma GCC unroll 4
        for (int v = 0; v < VECTORS; v++) {
            const float *y = tile->y + r * tile->stride + v * VECTOR;
            sums[r][v] = tile->resume ? *(const vector *)y : (vector){0};
            __builtin_prefetch(y + PANEL, 1, 2);
        }
    for (int64_t k = 0; k < tile->depth; k += UNROLL) {
        __builtin_prefetch(tile->next_weights + k * (LINE / UNROLL), 0, 2);
        __builtin_prefetch(tile->next_rows + k * 2, 0, 2);
#pragma GCC unroll 4
        for (int j = 0; j < UNROLL; j++, x++, w += VECTORS) {
#if PANEL > LINE
#pragma GCC unroll 4
            for (int i = 0; i < PANEL; i += LINE) __builtin_prefetch((const float *)w + AHEAD * PANEL + i);
#endif
#pragma GCC unroll 6
            for (int r = 0; r < height; r++) {
                vector spread = x[r * ROW] - (vector){0};
#pragma GCC unroll 4
                for (int v = 0; v < VECTORS; v++) sums[r][v] = FMA(spread, w[v], sums[r][v]);
            }
        }
    }
    const float *scale = tile->scale;
    const vector *bias = (const vector *)tile->bias;
#pragma GCC unroll 6
    for (int r = 0; r < height; r++) {
        vector *y = (vector *)(tile->y + r * tile->stride);
#pragma GCC unroll 4
        for (int v = 0; v < VECTORS; v++)
            y[v] = scale ? y[v] + sums[r][v] * *scale : bias ? sums[r][v] + bias[v] : sums[r][v];
    }
}

static __attribute__((noinline)) void multiply_rows(Tile tile, int64_t height) {
    if (height == TILE_ROWS) return multiply(&tile, TILE_ROWS);
    while (height) {
        int part = height >= 3 ? 3 : 1;
        if (part == 3) multiply(&tile, 3);
        else multiply(&tile, 1);
        height -= part;
        tile.rows += part * ROW;
        tile.y += part * tile.stride;
    }
}

/* A last panel, of which y has only `columns`. */
static void multiply_edge(Tile tile, int64_t height, int64_t columns) {
    float whole[TILE_ROWS][PANEL] = {0}, *y = tile.y;
    int64_t stride = tile.stride;
    for (int64_t r = 0; r < height; r++) memcpy(whole[r], y + r * stride, columns * sizeof(float));
    tile.y = whole[0];
    tile.stride = PANEL;
    multiply_rows(tile, height);
    for (int64_t r = 0; r < height; r++) memcpy(y + r * stride, whole[r], columns * sizeof(float));
}

/* Copy the inputs from `first` on of tile `t`'s rows. */
static void pack(const Product *p, int64_t t, int64_t first, float *to) {
    int64_t depth = MIN(DEPTH, p->inputs - first);
    for (int64_t row = t * TILE_ROWS; row < MIN((t + 1) * TILE_ROWS, p->rows); row++, to += ROW) {
        memcpy(to, p->x + row * p->x_stride + first, depth * sizeof(float));
        memset(to + depth, 0, UNROLL * sizeof(float));
    }
}

/* Tiles `top` to `bottom`, for the block of columns from `left`. */
static void multiply_block(const Product *p, int64_t top, int64_t bottom, int64_t left) {
    int64_t tiles = PARTS(p->rows, TILE_ROWS), inputs = PARTS(p->inputs, UNROLL) * UNROLL;
    int64_t columns = MIN(BLOCK_COLUMNS, PARTS(p->outputs, PANEL) * PANEL - left);
    float own[TILE] __attribute__((aligned(64)));
    for (int64_t first = 0; first < inputs; first += DEPTH) {
        int64_t depth = MIN(DEPTH, inputs - first);
        const float *block = p->weights + left * inputs + first * columns, *next = block + depth * columns;
        const float *bias = first + depth == inputs ? p->bias : 0;
        Tile tile = {.next_weights = next, .scale = p->scale, .depth = depth, .stride = p->y_stride};
        tile.resume = first > 0;
        for (int64_t t = top; t < bottom; t++) {
            int64_t height = MIN(TILE_ROWS, p->rows - t * TILE_ROWS);
            if (!p->packed) pack(p, t, first, own);
            tile.rows = p->packed ? p->packed + (first / DEPTH * tiles + t) * TILE : own;
            for (int64_t c = 0; c < columns; c += PANEL) {
                int64_t next_row = TILE_ROWS + c / PANEL % TILE_ROWS;
                const float *unpacked = p->x + (t * TILE_ROWS + next_row) * p->x_stride + first;
                tile.next_rows = p->packed ? tile.rows + next_row * ROW : unpacked;
                tile.weights = block + c * depth;
                tile.bias = bias ? bias + left + c : 0;
                tile.y = p->y + t * TILE_ROWS * p->y_stride + left + c;
                if (left + c + PANEL <= p->outputs) multiply_rows(tile, height);
                else multiply_edge(tile, height, p->outputs - left - c);
                if (tile.next_weights < next + depth * columns) tile.next_weights += depth * (LINE / UNROLL);
            }
        }
    }
}

/* The floats that `product` needs as `packed`. One block of columns reads each row once, and packs it as it goes. */
int64_t scratch(int64_t rows, int64_t inputs, int64_t outputs) {
    return outputs > BLOCK_COLUMNS ? PARTS(rows, TILE_ROWS) * PARTS(inputs, DEPTH) * TILE : 0;
}

/* y = x * weights^T + bias, or with `accumulate`, y += scale * x * weights^T for at most DEPTH inputs. */
void product(const float *x, const float *weights, const float *bias, float *y, float *packed, int64_t rows,
             int64_t inputs, int64_t outputs, int64_t x_stride, int64_t y_stride, int64_t accumulate, float scale) {
    Product p = {x, weights, bias, y, packed, rows, inputs, outputs, x_stride, y_stride, accumulate ? &scale : 0};
    int64_t tiles = PARTS(rows, TILE_ROWS), blocks = PARTS(outputs, BLOCK_COLUMNS);
    /* Rows are shared out only where the columns would leave threads idle: each share reads the weights again. */
    int64_t shares = MIN(PARTS(TASKS_PER_THREAD * omp_get_max_threads(), blocks), PARTS(tiles, 8));
#pragma omp parallel if (rows * inputs * outputs > PARALLEL_FROM)
    {
        if (packed) {
#pragma omp for schedule(static)
            for (int64_t t = 0; t < tiles; t++)
                for (int64_t first = 0; first < inputs; first += DEPTH)
                    pack(&p, t, first, packed + (first / DEPTH * tiles + t) * TILE);
        }
#pragma omp for schedule(dynamic) collapse(2)
        for (int64_t block = 0; block < blocks; block++)
            for (int64_t share = 0; share < shares; share++)
                multiply_block(&p, tiles * share / shares, tiles * (share + 1) / shares, block * BLOCK_COLUMNS);
    }
}
