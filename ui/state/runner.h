/* The work that this process does: one job at a time, and a queue behind it. */
#ifndef QUENCH_UI_RUNNER_H
#define QUENCH_UI_RUNNER_H

#include "ui/state/setup.h"

struct app;

struct errand {
    int64_t run;      /* 0 for a rival */
    char rival[1024]; /* the path of an output that no run wrote, to evaluate */
    bool evaluation;
    bool ladder; /* the evaluation is of all rungs of the run's ladder, and their card follows */
    bool new_resources; /* a resumed run takes the budgets now set; a new one has its own */
};

struct runner {
    struct quench_job *job; /* NULL when idle */
    struct errand current;
    struct errand *together; /* the evaluations that the job does, the current one first */
    int together_count;
    struct quench_event progress;
    double started, earlier_seconds; /* the clock, and the time the run had taken by then */
    bool stopping;
    struct errand *queue;
    int queued;
    struct setup awaiting; /* the run to create once the weights have come */
};

/* The output that a run started now would get. The caller frees. */
char *runner_next_output(const struct app *app);
/* Records a run of the present setup, fetching the weights first if need be, and queues it. */
void runner_create(struct app *app, const char *output);
void runner_weights_arrived(struct app *app, bool arrived);
/* Starts the order at once if there is no job, ahead of a queue that a pause has held. */
void runner_enqueue(struct app *app, struct errand errand);
/* As one job, as far as they are of one model. */
void runner_evaluate(struct app *app, const struct errand *errands, int count);
/* If the run is a rung: queues those that wait or, once none does, their evaluation and card. */
void runner_go_on_with_ladder(struct app *app, int64_t run);
/* Says how to upload it, or why it failed. */
bool runner_write_card(struct app *app, const struct quench_model_card_request *request);
void runner_dequeue(struct runner *runner, int64_t run);
void runner_stop(struct runner *runner);
void runner_collect(struct app *app);

bool runner_has_errand(const struct runner *runner, int64_t run);
bool runner_evaluates(const struct runner *runner, int64_t run);

/* Waits for the job to stop, and makes an unfinished run the program's outcome. */
void runner_pause_and_wait(struct app *app);
/* Passes the job and the queue to a process of their own. False, with a message, if that fails. */
bool runner_hand_over(struct app *app);
void runner_free(struct runner *runner);

#endif
