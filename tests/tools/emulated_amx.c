#include "tests/tools/emulated_amx.h"

#include <immintrin.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>
#include <unistd.h>

#include "kernels/cpu/amx.h"

enum { TILES = 8, MOST_ROWS = 16, ROW_BYTES = 64, CONFIG_BYTES = 64 };

static _Thread_local struct {
    uint8_t config[CONFIG_BYTES]; /* all zeros until one is loaded */
    uint8_t tiles[TILES][MOST_ROWS][ROW_BYTES];
} state;

static bool faulty;

static void require(bool holds, const char *fault)
{
    if (holds)
        return;
    dprintf(STDERR_FILENO, "emulated AMX: %s\n", fault);
    _exit(AMX_FAULT_EXIT_CODE);
}

static int row_bytes_of(int tile)
{
    return state.config[16 + 2 * tile] | state.config[17 + 2 * tile] << 8;
}

static int rows_of(int tile)
{
    return state.config[48 + tile];
}

/* ---- The instructions ---- */

static void release_tiles(void)
{
    memset(&state, 0, sizeof state);
}

static void load_config(const uint8_t *config)
{
    release_tiles();
    require(config[0] <= 1, "#GP: an unknown palette");
    if (config[0] == 0)
        return;
    memcpy(state.config, config, CONFIG_BYTES);
    require(config[1] == 0, "a start row, which only an interrupted load may leave");
    for (int i = 2; i < 16; i++)
        require(config[i] == 0, "#GP: a reserved byte is set");
    for (int tile = 0; tile < 16; tile++) {
        require(tile < TILES || !(row_bytes_of(tile) | rows_of(tile)), "#GP: a ninth tile");
        require(row_bytes_of(tile) <= ROW_BYTES && rows_of(tile) <= MOST_ROWS,
                "#GP: too large a tile");
        require(!row_bytes_of(tile) == !rows_of(tile),
                "#GP: a tile with only rows or only columns");
    }
}

static void require_tile(int tile)
{
    require(state.config[0], "#UD: the tiles are not configured");
    require(tile < TILES && rows_of(tile), "#UD: a tile that the configuration lacks");
    require(row_bytes_of(tile) % 4 == 0, "#UD: a row of no whole number of words");
}

static void zero_tile(int tile)
{
    require_tile(tile);
    memset(state.tiles[tile], 0, sizeof state.tiles[tile]);
}

static void move_tile(int tile, uint8_t *memory, int64_t stride, bool storing)
{
    (storing ? require_tile : zero_tile)(tile);
    for (int row = 0; row < rows_of(tile); row++, memory += stride) {
        uint8_t *own = state.tiles[tile][row];
        memcpy(storing ? memory : own, storing ? own : memory, (size_t)row_bytes_of(tile));
    }
}

/* Eight words of a row of a product. The pairs' first and second halves are summed apart. */
__attribute__((target("avx2,fma"))) static void multiply_words(float *out, const uint8_t *left,
                                                               const uint8_t *right, int depth)
{
    const __m256i high = _mm256_set1_epi32(-0x10000);
    __m256 even = _mm256_setzero_ps(), odd = even;
    for (int k = 0; k < depth; k++, left += 4, right += ROW_BYTES) {
        int32_t pair;
        memcpy(&pair, left, sizeof pair);
        __m256i a = _mm256_set1_epi32(pair), b = _mm256_loadu_si256((const void *)right);
        even = _mm256_fmadd_ps((__m256)_mm256_slli_epi32(a, 16), (__m256)_mm256_slli_epi32(b, 16),
                               even);
        odd = _mm256_fmadd_ps((__m256)(a & high), (__m256)(b & high), odd);
    }
    _mm256_storeu_ps(out, _mm256_loadu_ps(out) + (even + odd));
}

/* TDPBF16PS rounds to nearest, and takes and gives subnormals as 0, whatever MXCSR says. */
static void multiply_tiles(int out, int a, int b)
{
    enum { NEAREST_WITHOUT_SUBNORMALS = 0x9fc0 };
    require_tile(out);
    require_tile(a);
    require_tile(b);
    require(out != a && out != b && a != b, "#UD: one tile as two operands");
    require(rows_of(out) == rows_of(a) && row_bytes_of(out) == row_bytes_of(b) &&
                row_bytes_of(a) == 4 * rows_of(b),
            "#UD: the tiles' shapes do not fit");
    _mm_setcsr(NEAREST_WITHOUT_SUBNORMALS); /* until the handler returns */
    for (int row = 0; row < rows_of(out); row++) {
        float sums[ROW_BYTES / 4];
        memcpy(sums, state.tiles[out][row], sizeof sums);
        for (int word = 0; word < ROW_BYTES / 4; word += 8)
            multiply_words(sums + word, state.tiles[a][row],
                           (const uint8_t *)state.tiles[b] + 4 * word,
                           rows_of(b) - (faulty && row == MOST_ROWS - 1));
        memcpy(state.tiles[out][row], sums, (size_t)row_bytes_of(out));
    }
}

/* ---- Decoding: C4, two more bytes of VEX, the opcode, ModRM, and perhaps SIB and an offset ----
 */

struct instruction {
    int code;           /* the opcode, and then VEX's implied prefix: none, 66, F3 or F2 */
    int reg, rm, third; /* numbers of registers */
    bool in_memory;
    int64_t address, index; /* the scaled index is a tile's stride, and else part of the address */
    const uint8_t *end;
};

static int64_t register_value(const greg_t *registers, int number)
{
    static const int places[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                                 REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                                 REG_R12, REG_R13, REG_R14, REG_R15};
    return registers[places[number]];
}

static struct instruction decode(const uint8_t *at, const greg_t *registers)
{
    require(at[0] == 0xc4 && (at[1] & 0x1f) == 2 && !(at[2] & 0x84), "#UD: not a tile instruction");
    int inverted = ~at[1], mode = at[4] >> 6, base = at[4] & 7, high_base = inverted >> 2 & 8;
    struct instruction found = {at[3] << 4 | (at[2] & 3),
                                (at[4] >> 3 & 7) | (inverted >> 4 & 8),
                                base | high_base,
                                ~at[2] >> 3 & 15,
                                mode != 3,
                                .end = at + 5};
    if (!found.in_memory)
        return found;
    bool indexed = base == 4;
    if (indexed) {
        int sib = *found.end++, index = (sib >> 3 & 7) | (inverted >> 3 & 8);
        found.index = index == 4 ? 0 : register_value(registers, index) * (1 << (sib >> 6));
        base = sib & 7;
    }
    bool baseless = mode == 0 && base == 5;
    int32_t offset = 0;
    if (mode == 1) {
        offset = (*found.end++ ^ 0x80) - 0x80;
    } else if (mode == 2 || baseless) {
        memcpy(&offset, found.end, sizeof offset);
        found.end += sizeof offset;
    }
    found.address = offset + (!baseless ? register_value(registers, base | high_base)
                              : indexed ? 0
                                        : (int64_t)found.end);
    return found;
}

static uint8_t *pointer_to(int64_t address)
{
    return cpu_pointer((struct buffer){(uint64_t)address});
}

static void on_illegal_instruction(int number, siginfo_t *info, void *context)
{
    enum {
        LDTILECFG = 0x490,
        STTILECFG = 0x491,
        TILEZERO = 0x493,
        TILELOADDT1 = 0x4b1,
        TILESTORED = 0x4b2,
        TILELOADD = 0x4b3,
        TDPBF16PS = 0x5c2
    };
    (void)number, (void)info;
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    struct instruction it = decode(pointer_to(registers[REG_RIP]), registers);
    if (it.code == LDTILECFG && it.in_memory)
        load_config(pointer_to(it.address + it.index));
    else if (it.code == LDTILECFG) /* TILERELEASE */
        release_tiles();
    else if (it.code == STTILECFG)
        memcpy(pointer_to(it.address + it.index), state.config, CONFIG_BYTES);
    else if (it.code == TILEZERO)
        zero_tile(it.reg);
    else if (it.code == TILELOADD || it.code == TILELOADDT1 || it.code == TILESTORED)
        move_tile(it.reg, pointer_to(it.address), it.index, it.code == TILESTORED);
    else if (it.code == TDPBF16PS)
        multiply_tiles(it.reg, it.rm, it.third);
    else
        require(false, "#UD: an instruction that is not emulated");
    registers[REG_RIP] = (greg_t)it.end;
}

/* ---- In the place of the CPU and of Linux ---- */

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names */
enum amx_offer __real_amx_request(void), __wrap_amx_request(void);
__typeof__(cpu_open_variant) __real_cpu_open_variant, __wrap_cpu_open_variant;

static bool is_set_to(const char *word)
{
    const char *setting = getenv("EMULATED_AMX");
    return setting && strcmp(setting, word) == 0;
}

bool emulated_amx_start(void)
{
    if (!BUILDS_AMX || !__builtin_cpu_supports("avx2") || __real_amx_request() != AMX_ABSENT)
        return false;
    struct sigaction action = {.sa_sigaction = on_illegal_instruction, .sa_flags = SA_SIGINFO};
    return sigaction(SIGILL, &action, NULL) == 0;
}

enum amx_offer __wrap_amx_request(void)
{
    if (!emulated_amx_start())
        return __real_amx_request();
    faulty = is_set_to("faulty");
    return is_set_to("withheld") ? AMX_WITHHELD : AMX_GRANTED;
}

/* cmocka takes SIGILL for itself at the start of each test. */
enum quench_status __wrap_cpu_open_variant(const struct cpu_variant *variant, int threads,
                                           struct device **result, struct quench_error *error)
{
    emulated_amx_start();
    return __real_cpu_open_variant(variant, threads, result, error);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
