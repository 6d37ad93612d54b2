/*
 * A stand-in for libcuda, cuBLAS and cuSOLVER, for tests. It has the functions that
 * kernels/cuda/library.h lists, and ends the process at the first use that NVIDIA's documentation
 * forbids or leaves undefined. share/doc/cuda.md describes its settings.
 */
#ifndef QUENCH_TESTS_CUDA_DRIVER_H
#define QUENCH_TESTS_CUDA_DRIVER_H

#include <cuda.h>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>

#include "engine/base/numbers.h"
#include "tests/cuda/module.h"

#pragma GCC visibility push(hidden)

/* One call runs at a time, whatever its card. */
extern std::recursive_mutex driver_mutex;
#define LOCK std::lock_guard<std::recursive_mutex> driver_lock(driver_mutex)

/* Begins a call that needs the thread's context, which becomes `card`. */
#define ON_CARD                                                                                    \
    LOCK;                                                                                          \
    struct card &card = current_card(__func__)

#define REQUIRE(condition) ((condition) ? (void)0 : violation("%s needs %s", __func__, #condition))

/* ---- cards.cpp ---- */

/* A card, and its primary context. */
struct card {
    int number, retained, contexts;
    int64_t capacity, used, peak;
    bool faulty;                    /* the injected faults apply to it */
    bool crowded;                   /* another program has taken all its free memory */
    CUresult lost;                  /* an error that sticks */
    std::set<const void *> handles; /* its streams, events, modules and library handles */
    std::set<const card *> peers;   /* whose memory its context has been given access to */

    int64_t launches, threads, flops, uploaded, downloaded, from_peers;
    int64_t f32_flops, waits;             /* the former are among `flops` */
    int64_t f32_products, uploads;        /* calls of gemm, and of copies to it */
    std::map<std::string, int64_t> calls; /* of each kernel and library function */

    bool claim(int64_t bytes);
    /* Made up, from the work that it has been given so far. */
    double seconds() const;
    /* Counts a kernel or library call, and says whether it is to go wrong. */
    bool count(const char *name);
};

card &current_card(const char *call);
card &card_of(CUcontext context, const char *call);
/* Requires that `handle` is alive, and belongs to the card. */
void require_handle(const card &card, const void *handle, const char *call);
int64_t setting(const char *name, int64_t otherwise);

/* ---- memory.cpp ---- */

bool is_device_address(uint64_t address);
/* Where those bytes of the card really are. */
char *reach(const card &card, uint64_t address, int64_t bytes, const char *call);
/* Why the card may not use that address, or NULL if it may. */
const char *address_problem(const card &card, uint64_t address);
/* For an address that has no problem. */
uint64_t real_address(uint64_t address);
bool card_owns(const card &card, const void *real, size_t bytes);
/* Fails if anything has written just outside one of the card's allocations. */
void check_margins(const card &card, const char *culprit);

/* ---- streams.cpp ---- */

/* The work is done as late as the synchronisation that follows allows. */
void enqueue(const card &card, CUstream stream, const char *call, std::function<void()> work);
/* The same for a kernel or a library's call, which keep a card busy as copies do not. */
void enqueue_launch(const card &card, CUstream stream, const char *call,
                    std::function<void()> work);
/* The call whose work this thread is doing, or NULL. */
extern thread_local const char *call_in_progress;

/* ---- dry.cpp ---- */

bool is_dry();
/* Whether so many bytes are really written to a card. */
bool reaches_card(size_t bytes);
/* In place of the kernel. */
void make_up_results(const launch &launch);

/* ---- launches.cpp ---- */

/* Explains a crash in a kernel, or one on a device address. */
void watch_for_crashes();

#pragma GCC visibility pop

#endif
