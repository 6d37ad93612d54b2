/* What rank 0 tells the other ranks before a run, since only it has the database and the text. */
#ifndef QUENCH_RUN_JOB_MESSAGE_H
#define QUENCH_RUN_JOB_MESSAGE_H

#include "engine/run/run_context.h"

enum { JOB_MESSAGE_POINTERS = 11 };

struct job_message {
    struct quench_run run; /* its id, model, output, recipe, method and inputs' fingerprints */
    uint64_t source_stamp; /* without the devices */
    struct quench_resources resources;
    const char *partial_folder;
    struct samples samples;
    bool *finished, *compared;
    struct resume_point start;
    bool takes_seats;                    /* it has no run: the ranks are to choose their cards, */
    int64_t needed_vram;                 /* with so much free */
    bool whole;                          /* unless memory ran out */
    int64_t bytes[JOB_MESSAGE_POINTERS]; /* behind each pointer, in the order above */
};

void job_message_send(const struct run_context *ctx);
/* Has the other ranks call seats_take. `device` may be NULL. */
void job_message_call_to_seats(const char *device, int64_t needed_vram);
/* Tells the other ranks that no more work will come. */
void job_message_shut_down(void);

/* Waits for rank 0. False if it says that no more work will come. */
bool job_message_receive(struct job_message *message);
void job_message_free(struct job_message *message);

#endif
