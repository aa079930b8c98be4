/* Attention as our matmuls with a softmax between them, so that a query's bits depend on its own keys alone. */
#include "matmul.c"

/* Queries in one task. */
#define QUERIES 192

/* One head of one sequence. A token's numbers are `width` after the last one's. */
typedef struct {
    const number *query, *key, *value;
    int64_t queries, keys, head_dim, width, causal;
} Head;

/* A thread's share of the scratch. Scores and weights are [QUERIES, stride]. */
typedef struct {
    float *scores, *sums;
    number *weights;
    int64_t stride;
} Room;

static void multiply_alone(Matmul m) {
    m.scale = 1;
    for (int64_t left = 0; left < m.outputs; left += BLOCK_COLUMNS)
        multiply_block(&m, 0, PARTS(m.rows, TILE_ROWS), left);
}

/* [rows, keys]: each row of x against each of the head's keys, or values. */
static void against_keys(const Head *h, const number *x, int64_t rows, const number *keys, float *y, int64_t stride) {
    multiply_alone((Matmul){.x = x, .weights = keys, .y = y, .rows = rows, .inputs = h->head_dim, .outputs = h->keys,
                            .x_stride = h->width, .y_stride = stride, .output_stride = h->width, .input_stride = 1});
}

/* [rows, head_dim] in `sums`: the head's values, or keys, summed by each row of `weights`. */
static void sum_over_keys(const Head *h, const Room *room, int64_t rows, const number *values) {
    multiply_alone((Matmul){.x = room->weights, .weights = values, .y = room->sums, .rows = rows, .inputs = h->keys,
                            .outputs = h->head_dim, .x_stride = room->stride, .y_stride = h->head_dim,
                            .output_stride = 1, .input_stride = h->width});
}

/* Turns a query's scores into weights, which are 0 for the keys that it does not see. Returns their sum. */
static float exponentiate(const Head *h, int64_t query, float *restrict scores) {
    int64_t seen = h->causal ? h->keys - h->queries + query + 1 : h->keys;
    float largest = -INFINITY, scale = 1 / sqrt(h->head_dim);
#pragma omp simd reduction(max : largest)
    for (int64_t i = 0; i < seen; i++) largest = scores[i] > largest ? scores[i] : largest;
#pragma omp simd
    for (int64_t i = 0; i < seen; i++) scores[i] = exponential((scores[i] - largest) * scale);
    memset(scores + seen, 0, (h->keys - seen) * sizeof(float));
    return sum(scores, seen);
}

/* An odd number of cache lines, so that rows do not meet in one set of the cache. */
static int64_t stride_for(int64_t keys) { return (PARTS(keys, LINE) | 1) * LINE; }

static int64_t room_words(int64_t keys, int64_t head_dim) {
    return (3 * QUERIES + 2 * head_dim) * stride_for(keys) + QUERIES * head_dim;
}

static Room own_room(float *scratch, int64_t keys, int64_t head_dim) {
    int64_t stride = stride_for(keys);
    float *own = scratch + omp_get_thread_num() * room_words(keys, head_dim);
    return (Room){.weights = (number *)own, .sums = own + QUERIES * stride,
                  .scores = own + QUERIES * (stride + head_dim), .stride = stride};
}

/* The words that the next two functions need as `scratch`. */
int64_t attention_scratch(int64_t keys, int64_t head_dim) { return omp_get_max_threads() * room_words(keys, head_dim); }

/* One sequence. Each tensor is [tokens, heads, head_dim]. With `causal`, the last query is the last key's. */
void attend(const number *query, const number *key, const number *value, number *out, float *scratch, int64_t queries,
            int64_t keys, int64_t heads, int64_t head_dim, int64_t causal) {
    int64_t width = heads * head_dim, parts = PARTS(queries, QUERIES);
#pragma omp parallel for schedule(dynamic) collapse(2) if (queries * keys * width > PARALLEL_FROM)
    for (int64_t head = 0; head < heads; head++)
        for (int64_t part = 0; part < parts; part++) {
            int64_t top = queries * part / parts, rows = queries * (part + 1) / parts - top;
            int64_t column = head * head_dim;
            Head h = {query + column, key + column, value + column, queries, keys, head_dim, width, causal};
            Room room = own_room(scratch, keys, head_dim);
            float totals[QUERIES];
            against_keys(&h, h.query + top * width, rows, h.key, room.scores, room.stride);
            for (int64_t r = 0; r < rows; r++) {
                totals[r] = exponentiate(&h, top + r, room.scores + r * room.stride);
                write_row(room.scores + r * room.stride, room.weights + r * room.stride, keys);
            }
            sum_over_keys(&h, &room, rows, h.value);
            for (int64_t r = 0; r < rows; r++)
#pragma omp simd
                for (int64_t i = 0; i < head_dim; i++)
                    out[(top + r) * width + column + i] = narrow(room.sums[r * head_dim + i] / totals[r]);
        }
}

/* Adds to y, of [head_dim, stride], the rows of x summed by each column of `weights`. */
static void sum_over_queries(const Head *h, const Room *room, const number *x, int64_t rows, float *y) {
    number *transposed = (number *)room->sums;
    for (int64_t r = 0; r < rows; r++)
        for (int64_t i = 0; i < h->head_dim; i++) transposed[i * QUERIES + r] = x[r * h->width + i];
    multiply_alone((Matmul){.x = transposed, .weights = room->weights, .y = y, .rows = h->head_dim, .inputs = rows,
                            .outputs = h->keys, .x_stride = QUERIES, .y_stride = room->stride, .output_stride = 1,
                            .input_stride = room->stride, .add = 1});
}

/* The gradients of `attend`'s inputs, from that of its result. */
void attention_gradient(const number *query, const number *key, const number *value, const number *gradient,
                        number *of_query, number *of_key, number *of_value, float *scratch, int64_t queries,
                        int64_t keys, int64_t heads, int64_t head_dim, int64_t causal) {
    int64_t width = heads * head_dim, parts = PARTS(queries, QUERIES);
    float scale = 1 / sqrt(head_dim);
#pragma omp parallel for schedule(dynamic) if (queries * keys * width > PARALLEL_FROM)
    for (int64_t column = 0; column < width; column += head_dim) {
        Head h = {query + column, key + column, value + column, queries, keys, head_dim, width, causal};
        Room room = own_room(scratch, keys, head_dim);
        int64_t stride = room.stride;
        float *of_weights = room.scores + QUERIES * stride;
        float *key_sums = of_weights + QUERIES * stride, *value_sums = key_sums + head_dim * stride;
        memset(key_sums, 0, 2 * head_dim * stride * sizeof(float));
        for (int64_t part = 0; part < parts; part++) {
            int64_t top = queries * part / parts, rows = queries * (part + 1) / parts - top;
            int64_t at = top * width + column;
            against_keys(&h, query + at, rows, h.key, room.scores, stride);
            against_keys(&h, gradient + at, rows, h.value, of_weights, stride);
            for (int64_t r = 0; r < rows; r++) {
                float *restrict weights = room.scores + r * stride, *restrict own = of_weights + r * stride;
                float inverse = 1 / exponentiate(&h, top + r, weights), mean = 0;
#pragma omp simd reduction(+ : mean)
                for (int64_t i = 0; i < keys; i++) {
                    weights[i] *= inverse;
                    mean += weights[i] * own[i];
                }
#pragma omp simd
                for (int64_t i = 0; i < keys; i++) own[i] = weights[i] * (own[i] - mean) * scale;
                write_row(weights, room.weights + r * stride, keys);
            }
            sum_over_queries(&h, &room, gradient + at, rows, value_sums);
            for (int64_t r = 0; r < rows; r++) write_row(of_weights + r * stride, room.weights + r * stride, keys);
            sum_over_queries(&h, &room, query + at, rows, key_sums);
            sum_over_keys(&h, &room, rows, h.key);
            for (int64_t r = 0; r < rows; r++) write_row(room.sums + r * head_dim, of_query + at + r * width, head_dim);
        }
        for (int64_t k = 0; k < keys; k++)
            for (int64_t i = 0; i < head_dim; i++) {
                of_key[k * width + column + i] = narrow(key_sums[i * stride + k]);
                of_value[k * width + column + i] = narrow(value_sums[i * stride + k]);
            }
    }
}
