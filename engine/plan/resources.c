#include "engine/plan/resources.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "engine/base/string.h"
#include "engine/base/system.h"
#include "engine/team/ranks.h"

/* Resident code and data of the program and its libraries, the backend's aside. */
static const int64_t PROGRAM_BYTES = 16 * MIB;
/* Of the free memory, a default budget leaves a tenth to the file cache and other programs. */
static const double DEFAULT_SHARE = 0.9;
/* Open MPI with its plug-ins, the shared memory for each neighbour, and rank 0's server. */
static const int64_t RANK_BYTES = 16 * MIB, NEIGHBOUR_BYTES = 4 * MIB;
enum { MOST_THREADS = 1024 };
/* Of unified memory the host gets one part in so many, since spilling there saves nothing. */
enum { UNIFIED_HOST_PARTS = 4 };

static _Atomic int64_t front_end_bytes;

void quench_reserve_ram(int64_t bytes)
{
    front_end_bytes = bytes;
}

enum quench_status allotment_of(const struct quench_resources *resources,
                                const struct quench_model *model, struct allotment *allotment,
                                struct quench_error *error)
{
    if (resources->threads < 0 || resources->threads > MOST_THREADS)
        return FAIL_INPUT(error, "--threads must be from 1 to %d", MOST_THREADS);
    const struct ranks *ranks = ranks_here();
    *allotment = (struct allotment){
        .asked = {.max_ram = resources->max_ram,
                  .max_vram = resources->max_vram,
                  .threads = resources->threads},
        .free_ram = (int64_t)(DEFAULT_SHARE * (double)system_available_bytes()) / ranks->on_machine,
        .budget = {.threads_fixed = resources->threads > 0,
                   .held_bytes =
                       PROGRAM_BYTES + STORE_WORKING_BYTES + front_end_bytes + model->table_bytes,
                   .preparing_bytes = model->opening_bytes},
    };
    if (ranks->size > 1)
        allotment->budget.held_bytes += RANK_BYTES + NEIGHBOUR_BYTES * (ranks->on_machine - 1);
    return devices_named(resources->device, &allotment->named, error);
}

/* Where the card's memory is the RAM, what the user has not limited comes out of one pool. */
static void divide_unified_memory(struct allotment *allotment)
{
    struct budget *budget = &allotment->budget;
    struct devices *devices = &allotment->devices;
    int64_t pool = allotment->free_ram, count = devices->list.count;
    if (!allotment->asked.max_vram)
        budget->vram =
            min64(budget->vram, (pool - min64(budget->ram, pool / UNIFIED_HOST_PARTS)) / count);
    if (!allotment->asked.max_ram)
        budget->ram = max64(pool - count * budget->vram, 0);
    devices->vram_budget = budget->vram;
    for (int i = 0; i < count; i++)
        devices->budgets[i] = budget->vram;
}

void allotment_take(struct allotment *allotment, const struct device_list *list)
{
    const struct quench_resources *asked = &allotment->asked;
    int cores = (int)max64(system_cores() / ranks_here()->on_cores, 1);
    allotment->devices = devices_describe(list, asked->max_vram);
    allotment->threads = asked->threads ? asked->threads : cores;
    allotment->budget.ram = asked->max_ram ? asked->max_ram : allotment->free_ram;
    allotment->budget.vram = allotment->devices.vram_budget;
    if (!list->backend->uses_ram)
        allotment->threads = 1;
    if (allotment->devices.unified)
        divide_unified_memory(allotment);
}

void allotment_review(const struct allotment *allotment, struct notes *notes)
{
    const struct ranks *ranks = ranks_here();
    devices_review(&allotment->devices, notes);
    if (allotment->devices.list.backend->uses_ram && ranks->size > 1 && !allotment->asked.threads &&
        system_cores() == 1 && sysconf(_SC_NPROCESSORS_ONLN) >= 2L * ranks->on_machine)
        notes_add(notes, QUENCH_WARNING,
                  "each rank is bound to one core, and the others idle: start mpirun with "
                  "--bind-to none, or srun with --cpus-per-task");
}

struct memory_plan allotment_fit(const struct allotment *allotment,
                                 const struct allotted_work *work, struct quench_memory *layers)
{
    const struct device_list *list = &allotment->devices.list;
    struct pipeline_setup setup = work->setup;
    int here = work->knows_teams ? list->count : 1;
    setup.backend = list->backend;
    setup.speed = allotment->devices.speed;
    setup.ranked = work->knows_teams && ranks_here()->size > 1;
    setup.workers = setup.ranked ? ranks_here()->size : here;
    setup.threads = (int)max64(allotment->threads / here, 1);
    memcpy(setup.cards, list->cards, sizeof setup.cards);
    return budget_fit(&allotment->budget, setup, work->task, layers);
}

enum quench_status allotment_check_fit(const struct allotment *allotment,
                                       const struct memory_plan *fit, struct quench_error *error)
{
    const struct devices *devices = &allotment->devices;
    bool real = !allotment->asked.max_vram && devices->unavailable.status == QUENCH_OK;
    for (int i = 0; real && !fit->fits && i < devices->list.count; i++)
        if (devices->budgets[i] < fit->min_vram_bytes)
            return FAIL(error, QUENCH_NO_FIT,
                        "cuda:%d has only %s free, and this needs %s: make room there, or use "
                        "another --device",
                        devices->list.cards[i], quench_format_size(devices->budgets[i]).text,
                        quench_format_size(fit->min_vram_bytes).text);
    return budget_check(&allotment->budget, fit, error);
}

void allotment_add_samples(struct allotment *allotment, const struct quench_model *model,
                           const struct sample_request *request)
{
    allotment->budget.held_bytes += samples_held_bytes(request);
    raise_to(&allotment->budget.preparing_bytes, samples_loading_bytes(model, request));
}

enum quench_status allotment_check_device(const struct allotment *allotment,
                                          struct quench_error *error)
{
    TRY(devices_check(&allotment->devices, error));
    struct cpu_description description;
    return cpu_describe(&description, error);
}

struct quench_resources resources_merged(struct quench_resources own,
                                         const struct quench_resources *given)
{
    if (!given)
        return own;
    return (struct quench_resources){
        .device = given->device ? given->device : own.device,
        .max_ram = given->max_ram ? given->max_ram : own.max_ram,
        .max_vram = given->max_vram ? given->max_vram : own.max_vram,
        .threads = given->threads ? given->threads : own.threads,
        .scratch = given->scratch ? given->scratch : own.scratch,
        .no_reuse = given->no_reuse || own.no_reuse,
    };
}

bool resources_copy(struct quench_resources *to, const struct quench_resources *from)
{
    *to = from ? *from : (struct quench_resources){0};
    const char *device = to->device, *scratch = to->scratch;
    to->device = device ? string_copy(device) : NULL;
    to->scratch = scratch && scratch[0] ? path_absolute(scratch) : NULL;
    return (to->device || !device) && (to->scratch || !scratch || !scratch[0]);
}

void resources_free(struct quench_resources *resources)
{
    free((char *)resources->device);
    free((char *)resources->scratch);
    *resources = (struct quench_resources){0};
}
