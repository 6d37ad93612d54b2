/* Where every byte of an output goes. It is known before any work, so there is no save step. */
#ifndef QUENCH_FORMATS_LAYOUT_H
#define QUENCH_FORMATS_LAYOUT_H

#include "engine/formats/scheme.h"

enum { MODULE_MAX_PIECES = 6 };

struct piece {
    int64_t offset, bytes;
};

/* A quantized module's bytes: pieces of one file, whose meaning is the container's. */
struct placement {
    int file;
    int piece_count; /* 0 for a module that is not quantized */
    struct piece pieces[MODULE_MAX_PIECES];
};

struct layout_file {
    char *name; /* inside the output's folder */
    int64_t bytes;
};

/* What a layout will come to, found without building it. */
struct layout_totals {
    int64_t tensor_count;
    int64_t tensor_bytes;
    int64_t mmproj_bytes; /* among those */
    int64_t parameters;   /* written */
    int64_t other_bytes;  /* headers and side files, roughly */
    int64_t table_bytes;  /* the most RAM that building the layout and writing its frame take */
    int64_t frame_bytes;  /* more RAM for those two, all freed before any module is converted */
};

struct layout {
    struct layout_file *files; /* those that hold tensors */
    int file_count;
    bool has_mmproj;           /* as its last file */
    struct placement *modules; /* one for each module of the model */
    void *details;             /* the container's */
};

#endif
