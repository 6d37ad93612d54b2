/*
 * Streams and events, in the least kind order that is legal. Nothing runs until the host waits for
 * it, which shows a missing wait for a producer. What a stream is going to wait for then runs
 * before that stream's earlier work, which shows a buffer that is overwritten while still in use.
 */
#include <deque>
#include <memory>

#include "tests/cuda/driver/driver.h"

thread_local const char *call_in_progress;

namespace
{

struct queue;

/* Reached when the queue has done that many steps. */
struct mark {
    std::shared_ptr<queue> of;
    int64_t steps;
};

struct step {
    const char *call;
    mark awaited;
    std::function<void()> work;
};

struct queue {
    const card *owner;
    int64_t done;
    std::deque<step> pending;
    int64_t busy_until; /* the steps up to its last launch */
};

enum { LONGEST_QUEUE = 1024 };

} // namespace

struct CUstream_st {
    std::shared_ptr<queue> steps;

    mark end() const
    {
        return {steps, steps->done + (int64_t)steps->pending.size()};
    }
};

struct CUevent_st {
    mark recorded;
    bool timed;
    double seconds;
};

namespace
{

bool is_reached(const mark &mark)
{
    return !mark.of || mark.of->done >= mark.steps;
}

/* With `may_wait` false it stops at the first step that needs another stream to go on. */
void advance(const mark &goal, bool may_wait)
{
    if (is_reached(goal))
        return;
    queue &queue = *goal.of;
    for (int64_t i = 0; may_wait && i < goal.steps - queue.done; i++)
        if (queue.pending[i].awaited.of != goal.of)
            advance(queue.pending[i].awaited, false);
    while (!is_reached(goal)) {
        mark awaited = queue.pending.front().awaited;
        if (!may_wait && !is_reached(awaited))
            return;
        advance(awaited, true);
        step next = std::move(queue.pending.front());
        queue.pending.pop_front();
        call_in_progress = next.call;
        if (next.work && !queue.owner->lost)
            next.work();
        call_in_progress = nullptr;
        queue.done++;
    }
}

/* Whether the card will be idle by then: it has no launch left, or nothing at all. */
bool drains(const mark &goal)
{
    if (is_reached(goal))
        return false;
    const queue &queue = *goal.of;
    return goal.steps == queue.done + (int64_t)queue.pending.size() ||
           (queue.done < queue.busy_until && queue.busy_until <= goal.steps);
}

void append(const card &card, CUstream stream, step step)
{
    if (!stream)
        violation("%s: the default stream is not ordered with non-blocking ones", step.call);
    require_handle(card, stream, step.call);
    stream->steps->pending.push_back(std::move(step));
    if (stream->steps->pending.size() > LONGEST_QUEUE)
        advance({stream->steps, stream->steps->done + LONGEST_QUEUE / 2}, true);
}

} // namespace

void enqueue(const card &card, CUstream stream, const char *call, std::function<void()> work)
{
    append(card, stream, {call, {}, std::move(work)});
}

void enqueue_launch(const card &card, CUstream stream, const char *call,
                    std::function<void()> work)
{
    enqueue(card, stream, call, std::move(work));
    stream->steps->busy_until = stream->end().steps;
}

CUresult cuStreamCreate(CUstream *phStream, unsigned Flags)
{
    ON_CARD;
    REQUIRE(Flags == CU_STREAM_NON_BLOCKING);
    *phStream = new CUstream_st{std::make_shared<queue>(queue{&card, 0, {}})};
    card.handles.insert(*phStream);
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream hStream)
{
    ON_CARD;
    require_handle(card, hStream, __func__);
    card.waits++;
    advance(hStream->end(), true);
    return card.lost;
}

/* What is queued still runs, and so must still have its memory. */
CUresult cuStreamDestroy(CUstream hStream)
{
    ON_CARD;
    cuStreamSynchronize(hStream);
    card.handles.erase(hStream);
    delete hStream;
    return card.lost;
}

CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned Flags)
{
    ON_CARD;
    REQUIRE(Flags == 0);
    require_handle(card, hEvent, __func__);
    append(card, hStream, {__func__, hEvent->recorded, {}});
    return card.lost;
}

CUresult cuEventCreate(CUevent *phEvent, unsigned Flags)
{
    ON_CARD;
    REQUIRE((Flags & ~(CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING)) == 0);
    *phEvent = new CUevent_st{{}, !(Flags & CU_EVENT_DISABLE_TIMING), 0};
    card.handles.insert(*phEvent);
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent hEvent)
{
    ON_CARD;
    require_handle(card, hEvent, __func__);
    card.handles.erase(hEvent);
    delete hEvent;
    return card.lost;
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream)
{
    ON_CARD;
    require_handle(card, hEvent, __func__);
    require_handle(card, hStream, __func__);
    hEvent->recorded = hStream->end();
    hEvent->seconds = card.seconds();
    return card.lost;
}

CUresult cuEventElapsedTime(float *pMilliseconds, CUevent hStart, CUevent hEnd)
{
    ON_CARD;
    for (CUevent event : {hStart, hEnd}) {
        require_handle(card, event, __func__);
        REQUIRE(event->timed && event->recorded.of && is_reached(event->recorded));
    }
    *pMilliseconds = (float)(1e3 * (hEnd->seconds - hStart->seconds));
    return card.lost;
}

CUresult cuEventSynchronize(CUevent hEvent)
{
    ON_CARD;
    require_handle(card, hEvent, __func__);
    card.waits += drains(hEvent->recorded);
    advance(hEvent->recorded, true);
    return card.lost;
}
