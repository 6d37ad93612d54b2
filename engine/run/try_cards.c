/* Before work on cards: checking and timing them, with the other ranks if there are any. */
#include "engine/plan/seats.h"
#include "engine/run/job_message.h"
#include "engine/team/ranks.h"

static void seat_ranks(const struct quench_plan *plan)
{
    int64_t needed = plan_least_vram(plan), max_vram = plan->resources.max_vram;
    if (max_vram && max_vram < needed)
        needed = 0; /* no card is to blame */
    job_message_call_to_seats(plan->resources.device, needed);
    seats_take(&plan->allotment.named, needed);
}

void quench_plan_try_cards(struct quench_plan *plan)
{
    const struct device_list *named = &plan->allotment.named;
    const struct ranks *ranks = ranks_here();
    if (named->backend->uses_ram || ranks->rank > 0 || (ranks->size == 1 && !named->count))
        return;
    if (ranks->size > 1)
        seat_ranks(plan);
    else
        devices_try(named);
    plan_forecast(plan, plan->count);
    plan_count_if_tight(plan);
}
