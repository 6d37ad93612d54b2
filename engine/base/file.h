/*
 * File I/O by position, with errors that name the file. A full disk is QUENCH_STOPPED, since the
 * work can go on once there is space; a file that cannot be opened for reading is QUENCH_BAD_INPUT.
 */
#ifndef QUENCH_BASE_FILE_H
#define QUENCH_BASE_FILE_H

#include "engine/base/error.h"

/* {0} is a closed file. */
struct file {
    char *path;
    int descriptor;
};

enum file_mode {
    FILE_READ,
    FILE_UPDATE,  /* read and write; created if absent, never emptied */
    FILE_SCRATCH, /* `path` is a folder; the file has no name and goes when closed */
};

enum quench_status file_open(struct file *file, const char *path, enum file_mode mode,
                             struct quench_error *error);
void file_close(struct file *file);
int64_t file_size(const struct file *file);
/* Whether it has lost its last name since it was opened. */
bool file_is_removed(const struct file *file);

/* All of `count` bytes, or an error. Safe from several threads. */
enum quench_status file_read(const struct file *file, int64_t offset, void *bytes, int64_t count,
                             struct quench_error *error);
enum quench_status file_write(const struct file *file, int64_t offset, const void *bytes,
                              int64_t count, struct quench_error *error);
enum quench_status file_resize(const struct file *file, int64_t size, struct quench_error *error);
enum quench_status file_sync(const struct file *file, struct quench_error *error);

/* Starts the transfer and returns, so that it overlaps the caller's computing. */
void file_read_ahead(const struct file *file, int64_t offset, int64_t count);

/* A whole file or pipe of at most `limit` bytes, terminated. The caller frees. */
enum quench_status file_load(const char *path, int64_t limit, char **bytes, int64_t *count,
                             struct quench_error *error);
/* Replaces `path` whole or not at all, durably. */
enum quench_status file_save(const char *path, const void *bytes, int64_t count,
                             struct quench_error *error);
/* Copies contents, through symbolic links, and syncs the copy. */
enum quench_status file_copy(const char *from, const char *to, struct quench_error *error);

bool path_exists(const char *path); /* a dangling link exists */
bool path_is_folder(const char *path);
/* Absolute, with the links in its existing part resolved. NULL when memory runs out. */
char *path_absolute(const char *path);
char *path_parent(const char *path);
const char *path_name(const char *path);
enum quench_status path_make_folders(const char *path, struct quench_error *error);
/* Renames and syncs the folder. */
enum quench_status path_rename(const char *from, const char *to, struct quench_error *error);
/* Removes a file or a tree, not following links. Absence is no error. */
enum quench_status path_remove(const char *path, struct quench_error *error);
/* Of the file system that holds, or would hold, `path`; -1 if unknown. */
int64_t path_free_bytes(const char *path);

#endif
