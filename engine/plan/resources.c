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

static _Atomic int64_t front_end_bytes;

void quench_reserve_ram(int64_t bytes)
{
    front_end_bytes = bytes;
}

enum quench_status allotment_of(const struct quench_resources *resources,
                                const struct quench_model *model, struct allotment *allotment,
                                struct notes *notes, struct quench_error *error)
{
    if (resources->threads < 0 || resources->threads > MOST_THREADS)
        return FAIL_INPUT(error, "--threads must be from 1 to %d", MOST_THREADS);
    const struct ranks *ranks = ranks_here();
    int cores = (int)max64(system_cores() / ranks->on_cores, 1);
    *allotment = (struct allotment){
        .threads = resources->threads ? resources->threads : cores,
        .budget = {.ram = resources->max_ram,
                   .threads_fixed = resources->threads > 0,
                   .held_bytes =
                       PROGRAM_BYTES + STORE_WORKING_BYTES + front_end_bytes + model->table_bytes,
                   .preparing_bytes = model->opening_bytes},
    };
    if (!resources->max_ram)
        allotment->budget.ram =
            (int64_t)(DEFAULT_SHARE * (double)system_available_bytes()) / ranks->on_machine;
    if (ranks->size > 1)
        allotment->budget.held_bytes += RANK_BYTES + NEIGHBOUR_BYTES * (ranks->on_machine - 1);
    TRY(devices_choose(resources, &allotment->devices, notes, error));
    allotment->backend = allotment->devices.backend;
    allotment->budget.vram = allotment->devices.vram_budget;
    if (!allotment->backend->uses_ram)
        allotment->threads = 1;
    else if (ranks->size > 1 && !resources->threads && system_cores() == 1 &&
             sysconf(_SC_NPROCESSORS_ONLN) >= 2L * ranks->on_machine)
        notes_add(notes, QUENCH_WARNING,
                  "each rank is bound to one core, and the others idle: start mpirun with "
                  "--bind-to none, or srun with --cpus-per-task");
    return QUENCH_OK;
}

struct pipeline_setup allotment_setup(const struct allotment *allotment,
                                      const struct quench_model *model, int64_t tokens,
                                      int64_t longest)
{
    return (struct pipeline_setup){.model = model,
                                   .backend = allotment->backend,
                                   .threads = allotment->threads,
                                   .workers = 1,
                                   .cards = {allotment->devices.cards[0]},
                                   .tokens = tokens,
                                   .longest = longest};
}

struct pipeline_setup allotment_team_setup(const struct allotment *allotment,
                                           const struct quench_model *model, int64_t tokens,
                                           int64_t longest)
{
    const struct devices *devices = &allotment->devices;
    struct pipeline_setup setup = allotment_setup(allotment, model, tokens, longest);
    setup.ranked = ranks_here()->size > 1;
    setup.workers = setup.ranked ? ranks_here()->size : devices->count;
    setup.threads = (int)max64(setup.threads / devices->count, 1);
    memcpy(setup.cards, devices->cards, sizeof setup.cards);
    return setup;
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
