/* Reads HQQ modules. Each one's own tensors say how it is stored, so the config is not needed. */
#include <string.h>

#include "engine/base/numbers.h"
#include "engine/formats/hqq/container.h"
#include "engine/formats/hqq/slabs.h"

enum { CODES, SCALES, ZEROS, SETTING };

static enum quench_status read_setting(const struct packed_folder *folder,
                                       struct found_matrix *found, const char *suffix, void *value,
                                       int64_t bytes, struct quench_error *error)
{
    TRY(packed_need(folder, found, SETTING, suffix, error));
    int tensor = found->packed.tensors[SETTING];
    TRY(packed_require(folder, tensor, packed_piece(folder, tensor)->bytes == bytes, error));
    return checkpoint_read(&folder->stored, tensor, 0, value, bytes, error);
}

/* A packing's name starts with the bits that a code takes up, which at 5 and 6 bits is 8. */
static enum quench_status read_settings(const struct packed_folder *folder,
                                        struct found_matrix *found, struct quench_error *error)
{
    int64_t shape[2];
    TRY(read_setting(folder, found, ".shape", shape, sizeof shape, error));
    TRY(packed_require(folder, found->packed.tensors[SETTING],
                       min64(shape[0], shape[1]) > 0 && max64(shape[0], shape[1]) <= INT32_MAX / 8,
                       error));
    int32_t axis;
    TRY(read_setting(folder, found, ".axis", &axis, sizeof axis, error));
    char packing[sizeof "4bit_u8"] = "";
    TRY(read_setting(folder, found, ".packing", packing, sizeof packing - 1, error));
    if ((axis != 0 && axis != 1) || !packing[0] || !strchr("12348", packing[0]))
        return FAIL_INPUT(error, "%s is damaged: %s has an axis or a packing that hqq lacks",
                          folder->path, found->stem);
    found->packed.rows = shape[0];
    found->packed.columns = shape[1];
    found->packed.variant = axis;
    found->scheme = (struct source_scheme){"HQQ", .grid.bits = packing[0] - '0'};
    return QUENCH_OK;
}

static struct slab_matrix matrix_of(const struct packed_folder *folder,
                                    const struct packed_tensor *packed, int bits)
{
    const int *tensors = packed->tensors;
    int64_t groups = tensor_elements(packed_piece(folder, tensors[SCALES]));
    return (struct slab_matrix){.groups = groups,
                                .group_size = packed->rows * packed->columns / groups,
                                .strided = packed->variant == 0,
                                .bits = bits,
                                .scale_type = packed_element(folder, tensors[SCALES]),
                                .zero_type = packed_element(folder, tensors[ZEROS])};
}

static enum quench_status find(const struct packed_folder *folder, int tensor,
                               struct found_matrix *found, struct quench_error *error)
{
    const struct packed_tensor *packed = &found->packed;
    if (!packed_take_codes(folder, tensor, ".W_q", found))
        return QUENCH_OK;
    TRY(packed_need(folder, found, SCALES, ".scale", error));
    TRY(packed_need(folder, found, ZEROS, ".zero", error));
    TRY(read_settings(folder, found, error));
    int64_t groups = tensor_elements(packed_piece(folder, packed->tensors[SCALES]));
    for (int i = SCALES; i <= ZEROS; i++) {
        const struct tensor *piece = packed_piece(folder, packed->tensors[i]);
        TRY(packed_require(folder, packed->tensors[i],
                           tensor_holds_floats(piece) && tensor_elements(piece) == groups &&
                               groups > 0 && packed->rows * packed->columns % groups == 0,
                           error));
    }
    /* By its bytes alone, since view_as_float gives the codes another type. */
    struct slab_matrix matrix = matrix_of(folder, packed, found->scheme.grid.bits);
    struct slabs slabs = slabs_of(&matrix);
    int64_t bytes = slabs.rows * slabs.columns * slabs.word_bytes;
    return packed_require(folder, tensor,
                          slabs.whole && packed_piece(folder, tensor)->bytes == bytes, error);
}

static enum quench_status read_packed(const struct packed_folder *folder,
                                      const struct packed_tensor *packed,
                                      struct packed_request request, struct quench_error *error)
{
    struct slab_matrix matrix = matrix_of(folder, packed, packed->scheme->grid.bits);
    matrix.codes = request.pieces[CODES];
    matrix.scales = request.pieces[SCALES];
    matrix.zeros = request.pieces[ZEROS];
    return slabs_read(&matrix, request.first_row * packed->columns, request.rows * packed->columns,
                      request.values, error);
}

const struct unpacking hqq_unpacking = {
    .methods = "hqq", .has_settings = true, .find = find, .read = read_packed};
