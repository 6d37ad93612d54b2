/* Modules and launches. The image that nvcc made is only looked at; its host build runs instead. */
#include <csignal>
#include <cstring>
#include <deque>
#include <dlfcn.h>
#include <vector>

#include "tests/cuda/driver/driver.h"

struct CUfunc_st {
    const struct kernel *kernel;
    void (*run)(const launch &launch);
};

struct CUmod_st {
    void *library;
    std::deque<CUfunc_st> functions;
};

namespace
{

const uint32_t FATBIN_MAGIC = 0xba55ed50;
const int64_t MODULE_BYTES = 4 * MIB;

thread_local struct {
    const struct card *card;
    const char *kernel;
    const char *suspect; /* the problem of a parameter that was left as a device address */
} running;

struct sigaction earlier_actions[NSIG];

void explain_crash(int signal, siginfo_t *info, void *context)
{
    if (running.kernel && signal == SIGILL)
        violation("%s made a misaligned access, or indexed past an array", running.kernel);
    if (running.kernel)
        violation("%s on card %d used %s", running.kernel, running.card->number,
                  running.suspect ? running.suspect : "an address outside any allocation");
    if (call_in_progress)
        violation("%s ran after its memory was freed", call_in_progress);
    /* The processor does not say which address was not canonical, but a register holds it. */
    const greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    for (int i = 0; i < REG_RIP && signal != SIGILL && !info->si_addr; i++)
        if (is_device_address(registers[i]))
            violation("the host touched device memory");
    sigaction(signal, &earlier_actions[signal], nullptr);
    raise(signal);
}

/* STAND_IN_MODULE names a file beside this library. */
std::string module_path()
{
    Dl_info self;
    dladdr((void *)module_path, &self);
    std::string path = self.dli_fname;
    const char *name = getenv("STAND_IN_MODULE");
    return path.substr(0, path.rfind('/') + 1) + (name ? name : "kernels.so");
}

void check_shape(const kernel &kernel, triple grid, triple block)
{
    uint64_t threads = (uint64_t)block.x * block.y * block.z;
    if (!threads || threads > MOST_THREADS || threads > kernel.most_threads || block.z > 64)
        violation("%s: an illegal block of (%u, %u, %u) threads", kernel.name, block.x, block.y,
                  block.z);
    if (!grid.x || !grid.y || !grid.z || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535)
        violation("%s: an illegal grid of (%u, %u, %u) blocks", kernel.name, grid.x, grid.y,
                  grid.z);
}

/*
 * Turns device addresses into real ones. A bad one stays as it is, and so crashes if it is used:
 * it may be only what a structure's padding happens to hold. Returns the problem of such a one.
 */
const char *translate(const card &card, std::vector<uint64_t> &words)
{
    const char *suspect = nullptr;
    for (uint64_t &word : words) {
        if (!is_device_address(word))
            continue;
        const char *problem = address_problem(card, word);
        suspect = problem ? problem : suspect;
        word = problem ? word : real_address(word);
    }
    return suspect;
}

} // namespace

void watch_for_crashes()
{
    struct sigaction action = {};
    action.sa_sigaction = explain_crash;
    action.sa_flags = SA_SIGINFO;
    for (int signal : {SIGSEGV, SIGBUS, SIGILL})
        sigaction(signal, &action, &earlier_actions[signal]);
}

CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
    ON_CARD;
    REQUIRE((uintptr_t)image % 8 == 0 && *(const uint32_t *)image == FATBIN_MAGIC);
    if (setting("STAND_IN_CAPABILITY", 86) < 80)
        return CUDA_ERROR_NO_BINARY_FOR_GPU;
    if (card.faulty && setting("STAND_IN_NO_PTX", 0))
        return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
    void *library = dlopen(module_path().c_str(), RTLD_NOW);
    if (!library)
        violation("%s", dlerror());
    if (!card.claim(MODULE_BYTES))
        return CUDA_ERROR_OUT_OF_MEMORY;
    *module = new CUmod_st{library, {}};
    card.handles.insert(*module);
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule hmod)
{
    ON_CARD;
    require_handle(card, hmod, __func__);
    for (const CUfunc_st &function : hmod->functions)
        card.handles.erase(&function);
    card.handles.erase(hmod);
    card.used -= MODULE_BYTES;
    delete hmod;
    return card.lost;
}

CUresult cuModuleGetFunction(CUfunction *hfunc, CUmodule hmod, const char *name)
{
    ON_CARD;
    require_handle(card, hmod, __func__);
    auto *row = (const kernel *)dlsym(hmod->library, "stand_in_kernels");
    while (row->name && strcmp(row->name, name) != 0)
        row++;
    if (!row->name)
        violation("the module has no kernel %s", name);
    hmod->functions.push_back({row, (decltype(&stand_in_run))dlsym(hmod->library, "stand_in_run")});
    *hfunc = &hmod->functions.back();
    card.handles.insert(*hfunc);
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction f, unsigned gridDimX, unsigned gridDimY, unsigned gridDimZ,
                        unsigned blockDimX, unsigned blockDimY, unsigned blockDimZ,
                        unsigned sharedMemBytes, CUstream hStream, void **kernelParams,
                        void **extra)
{
    ON_CARD;
    require_handle(card, f, __func__);
    const kernel &kernel = *f->kernel;
    REQUIRE(kernelParams && !extra && kernel.parameter_bytes <= 4096);
    if (sharedMemBytes)
        violation("dynamic shared memory is not emulated");
    launch launch = {};
    launch.kernel = &kernel;
    launch.grid = {gridDimX, gridDimY, gridDimZ};
    launch.block = {blockDimX, blockDimY, blockDimZ};
    check_shape(kernel, launch.grid, launch.block);
    launch.sabotaged = card.count(kernel.name);
    launch.backwards = card.calls[kernel.name] % 2 == 0;
    launch.owns = [](const void *at, size_t bytes) { return card_owns(*running.card, at, bytes); };
    /* A first launch loads code, and any may need more local memory. */
    if (card.crowded)
        return CUDA_ERROR_OUT_OF_MEMORY;
    card.threads += (int64_t)gridDimX * gridDimY * gridDimZ * blockDimX * blockDimY * blockDimZ;

    std::vector<uint64_t> words(divide_up((int64_t)kernel.parameter_bytes, 8));
    memcpy(words.data(), kernelParams[0], kernel.parameter_bytes);
    enqueue_launch(card, hStream, __func__, [&card, launch, words, run = f->run]() mutable {
        const char *name = launch.kernel->name;
        running = {&card, name, translate(card, words)};
        launch.parameters = words.data();
        (is_dry() ? make_up_results : run)(launch);
        running = {};
        check_margins(card, name);
    });
    return card.lost;
}
