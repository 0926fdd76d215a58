// What every graph needs, compiled once for a machine: matrix products, and the loop over a graph's kernels.
//
// A kernel's work is divided into tasks by its shapes alone, so the number of threads changes no result.

struct Step {
    int (*kernel)(char **operands, long task);
    char **operands;
    long tasks;
};

// Gives the index of a kernel that has failed, or -1.
extern "C" long run(const Step *steps, long count, long threads) {
    for (long index = 0; index < count; index++) {
        const Step step = steps[index];
        if (threads > 1 && step.tasks > 1) {
#pragma omp parallel for schedule(static) num_threads(threads)
            for (long task = 0; task < step.tasks; task++) step.kernel(step.operands, task);
        } else {
            for (long task = 0; task < step.tasks; task++)
                if (step.kernel(step.operands, task)) return index;
        }
    }
    return -1;
}

// A tile of the product stays in the vector registers, of which AVX-512 has 32 and the others 16 or more.
constexpr long LANES = __BIGGEST_ALIGNMENT__ / 4, VECTORS = LANES == 16 ? 4 : 2;
constexpr long TILE_ROWS = 6, TILE_COLUMNS = VECTORS * LANES, DEPTH = 256;
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

struct Strides { long member, row, column; };
struct Product { long rows, columns, depth, task_rows, task_columns; Strides out, a, b, bias; };

static inline long least(long a, long b) { return a < b ? a : b; }

// out = start + a @ panel, for up to TILE_ROWS rows. `panel` is [depth, TILE_COLUMNS].
template <long vectors>
static void tile(const float *a, Strides as, const float *panel, long depth, const float *start,
                 long start_row, float *out, long out_row, long rows, long columns) {
    Vector sums[TILE_ROWS][vectors] = {};
    const float *row[TILE_ROWS];
#pragma GCC unroll 6
    for (long i = 0; i < TILE_ROWS; i++) row[i] = a + least(i, rows - 1) * as.row;
    for (long k = 0; k < depth; k++) {
        const Vector *b = (const Vector *)(panel + k * TILE_COLUMNS);
#pragma GCC unroll 6
        for (long i = 0; i < TILE_ROWS; i++)
#pragma GCC unroll 4
            for (long v = 0; v < vectors; v++) sums[i][v] += row[i][k * as.column] * b[v];
    }
#pragma GCC unroll 6
    for (long i = 0; i < TILE_ROWS; i++, out += out_row, start += start ? start_row : 0) {
        if (i == rows) break;
        Vector line[vectors], *target = columns == vectors * LANES ? (Vector *)out : line;
#pragma GCC unroll 4
        for (long v = 0; v < vectors; v++)
            target[v] = start && target != line ? sums[i][v] + ((const Vector *)start)[v] : sums[i][v];
        for (long j = 0; target == line && j < columns; j++) out[j] = ((float *)line)[j] + (start ? start[j] : 0);
    }
}

// Copies [depth, columns] of b to where a tile reads it in order, with zeros up to a whole vector.
static void pack(const float *b, Strides bs, float *__restrict panel, long depth, long columns) {
    if (columns < TILE_COLUMNS) __builtin_memset(panel, 0, 4 * depth * TILE_COLUMNS);
    long first = 0;
    if (bs.column == 1) {
        for (; first + LANES <= columns; first += LANES)
            for (long k = 0; k < depth; k++)
                *(Vector *)(panel + k * TILE_COLUMNS + first) = *(const Vector *)(b + k * bs.row + first);
    }
    for (; first + 8 <= columns; first += 8)
        for (long k = 0; k < depth; k++)
#pragma GCC unroll 8
            for (long j = 0; j < 8; j++) panel[k * TILE_COLUMNS + first + j] = b[k * bs.row + (first + j) * bs.column];
    for (; first < columns; first++)
        for (long k = 0; k < depth; k++) panel[k * TILE_COLUMNS + first] = b[k * bs.row + first * bs.column];
}

// The operands are a Product, the result, a, b, and a bias or null. A task is a block of a member.
extern "C" int product(char **operands, long task) {
    const Product p = *(Product *)operands[0];
    const long across = (p.columns - 1) / p.task_columns + 1, down = (p.rows - 1) / p.task_rows + 1;
    const long member = task / across / down, top = task / across % down * p.task_rows;
    const long left = task % across * p.task_columns, right = least(left + p.task_columns, p.columns);
    const long bottom = least(top + p.task_rows, p.rows);
    float *out = (float *)operands[1] + member * p.out.member;
    const float *a = (float *)operands[2] + member * p.a.member, *b = (float *)operands[3] + member * p.b.member;
    const float *bias = operands[4] ? (float *)operands[4] + member * p.bias.member : nullptr;
    alignas(64) float panel[DEPTH * TILE_COLUMNS];
    for (long j = left; j < right; j += TILE_COLUMNS) {
        const long columns = least(TILE_COLUMNS, right - j);
        const auto multiply = columns <= LANES ? tile<1> : columns <= 2 * LANES ? tile<2> : tile<VECTORS>;
        for (long k = 0; k < p.depth; k += DEPTH) {
            const long depth = least(DEPTH, p.depth - k);
            pack(b + k * p.b.row + j * p.b.column, p.b, panel, depth, columns);
            for (long i = top; i < bottom; i += TILE_ROWS) {
                float *block = out + i * p.out.row + j;
                const float *start = k ? block : bias ? bias + i * p.bias.row + j : nullptr;
                multiply(a + i * p.a.row + k * p.a.column, p.a, panel, depth, start, k ? p.out.row : p.bias.row,
                         block, p.out.row, bottom - i, columns);
            }
        }
    }
    return 0;
}
