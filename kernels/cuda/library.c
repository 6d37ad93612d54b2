#include "kernels/cuda/library.h"

#include <dlfcn.h>
#include <glob.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/base/numbers.h"

struct nvidia nvidia;

/* configure gives the folder of the toolkit that it found. */
#ifndef CUDA_LIBRARY_FOLDER
#define CUDA_LIBRARY_FOLDER "/usr/local/cuda/lib64"
#endif

#define QUOTE(text) #text
#define EXPANDED(macro) QUOTE(macro)
#define BLAS_NAME "libcublas.so." EXPANDED(CUBLAS_VER_MAJOR)
#define SOLVER_NAME "libcusolver.so." EXPANDED(CUSOLVER_VER_MAJOR)

struct import {
    const char *symbol;
    void *slot;
};

#define IMPORT(name) {EXPANDED(name), &nvidia.name},
static const struct import driver_imports[] = {CUDA_DRIVER_FUNCTIONS(IMPORT)};
static const struct import blas_imports[] = {CUDA_BLAS_FUNCTIONS(IMPORT)};
static const struct import solver_imports[] = {CUDA_SOLVER_FUNCTIONS(IMPORT)};

/*
 * Only the environment can say these, and it is safe to change only before there are threads.
 * NVIDIA_TF32_OVERRIDE=1 would turn f32 products into TF32 ones, whatever a handle's math mode. A
 * driver older than CUDA 12.2 would load every kernel of the libraries, which no plan allows for.
 */
__attribute__((constructor)) static void set_library_environment(void)
{
    setenv("NVIDIA_TF32_OVERRIDE", "0", 1);
    setenv("CUDA_MODULE_LOADING", "LAZY", 0);
}

static enum quench_status import_all(void *library, const char *name, const struct import *imports,
                                     int count, struct quench_error *error)
{
    for (int i = 0; i < count; i++) {
        void *function = dlsym(library, imports[i].symbol);
        if (!function)
            return FAIL_INPUT(error,
                              "%s is too old, as it lacks %s: update it, or use --device cpu", name,
                              imports[i].symbol);
        memcpy(imports[i].slot, &function, sizeof function);
    }
    return QUENCH_OK;
}

const char *nvidia_result_text(CUresult result)
{
    const char *text = NULL;
    return nvidia.cuGetErrorString(result, &text) == CUDA_SUCCESS && text ? text : "unknown error";
}

static enum quench_status load_driver(struct quench_error *error)
{
    const char *name = "libcuda.so.1";
    void *library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return FAIL_INPUT(error, "no NVIDIA driver (%s): install it, or use --device cpu",
                          dlerror());
    TRY(import_all(library, name, driver_imports, COUNT_OF(driver_imports), error));
    int version = 0;
    CUresult result = nvidia.cuInit(0);
    if (result == CUDA_SUCCESS)
        result = nvidia.cuDriverGetVersion(&version);
    if (result != CUDA_SUCCESS)
        return FAIL_INPUT(error,
                          "the NVIDIA driver offers no card (%s): check nvidia-smi and "
                          "CUDA_VISIBLE_DEVICES, or use --device cpu",
                          nvidia_result_text(result));
    if (version / 1000 < CUDA_VERSION / 1000)
        return FAIL_INPUT(error,
                          "the NVIDIA driver supports CUDA %d.%d, and this build needs %d: update "
                          "the driver, build with an older toolkit, or use --device cpu",
                          version / 1000, version % 1000 / 10, CUDA_VERSION / 1000);
    return QUENCH_OK;
}

static void *open_first_match(const char *pattern)
{
    glob_t found = {0};
    void *library = NULL;
    if (glob(pattern, GLOB_BRACE, NULL, &found) == 0)
        for (size_t i = 0; i < found.gl_pathc && !library; i++)
            library = dlopen(found.gl_pathv[i], RTLD_NOW | RTLD_LOCAL);
    globfree(&found);
    return library;
}

/* From a Python environment: where NVIDIA's wheels, which PyTorch brings, or conda put it. */
static void *open_under(const char *prefix, int length, const char *name)
{
    char pattern[2 * PATH_MAX];
    if (!prefix || prefix[0] != '/')
        return NULL;
    snprintf(pattern, sizeof pattern,
             "%.*s/lib{,64}{/python3*/{site,dist}-packages/nvidia/*/lib,}/%s", length, prefix,
             name);
    return open_first_match(pattern);
}

/* Older wheels do not say where the libraries lie that cuSOLVER needs. */
static void *open_in_environment(const char *prefix, int length, const char *name)
{
    if (strcmp(name, SOLVER_NAME) == 0) {
        char linker[32];
        snprintf(linker, sizeof linker, "libnvJitLink.so.%d", CUDA_VERSION / 1000);
        if (open_under(prefix, length, linker))
            open_under(prefix, length, "libcusparse.so.*");
    }
    return open_under(prefix, length, name);
}

/* An environment that is not activated still has its `bin` on the path. */
static void *open_beside_programs(const char *name)
{
    static const char bin[] = "/bin";
    void *library = NULL;
    for (const char *at = getenv("PATH"); at && *at && !library; at += *at == ':') {
        int length = (int)strcspn(at, ":"), prefix = length - (int)strlen(bin);
        if (prefix > 0 && strncmp(at + prefix, bin, strlen(bin)) == 0)
            library = open_in_environment(at, prefix, name);
        at += length;
    }
    return library;
}

static void *open_elsewhere(const char *name)
{
    char path[PATH_MAX];
    void *library = open_in_environment(getenv("VIRTUAL_ENV"), PATH_MAX, name);
    if (!library)
        library = open_in_environment(getenv("CONDA_PREFIX"), PATH_MAX, name);
    snprintf(path, sizeof path, "%s/%s", CUDA_LIBRARY_FOLDER, name);
    if (!library)
        library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    return library ? library : open_beside_programs(name);
}

static enum quench_status load_library(const char *name, const struct import *imports, int count,
                                       struct quench_error *error)
{
    void *library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        error_set(error, QUENCH_BAD_INPUT,
                  "cannot load %s (%s): name the folder of CUDA %d's libraries in LD_LIBRARY_PATH, "
                  "activate a Python environment that has them, or use --device cpu",
                  name, dlerror(), CUDA_VERSION / 1000);
        library = open_elsewhere(name);
    }
    return library ? import_all(library, name, imports, count, error) : QUENCH_BAD_INPUT;
}

static enum quench_status load_libraries(struct quench_error *error)
{
    TRY(load_library(BLAS_NAME, blas_imports, COUNT_OF(blas_imports), error));
    return load_library(SOLVER_NAME, solver_imports, COUNT_OF(solver_imports), error);
}

struct loading {
    bool tried;
    struct quench_error outcome;
};

static enum quench_status load_once(struct loading *loading,
                                    enum quench_status (*load)(struct quench_error *error),
                                    struct quench_error *error)
{
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&mutex);
    if (!loading->tried) {
        loading->outcome.status = load(&loading->outcome);
        loading->tried = true;
    }
    pthread_mutex_unlock(&mutex);
    if (loading->outcome.status != QUENCH_OK)
        *error = loading->outcome;
    return loading->outcome.status;
}

enum quench_status nvidia_load_driver(struct quench_error *error)
{
    static struct loading loading;
    return load_once(&loading, load_driver, error);
}

enum quench_status nvidia_load_all(struct quench_error *error)
{
    static struct loading loading;
    TRY(nvidia_load_driver(error));
    return load_once(&loading, load_libraries, error);
}
