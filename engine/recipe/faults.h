/* Gathers one kind of fault over thousands of modules into a few notes. Start from {0}. */
#ifndef QUENCH_RECIPE_FAULTS_H
#define QUENCH_RECIPE_FAULTS_H

#include "engine/base/notes.h"

enum { FAULTS_SHOWN = 4 };

struct faults {
    struct {
        uint64_t cause;
        int count;
        struct quench_error first;
    } shown[FAULTS_SHOWN];
    int shown_count;
    int others; /* whose causes are not shown */
};

/* Counts a fault. Returns where its message goes if it is the first of its cause, else NULL. */
struct quench_error *faults_add(struct faults *faults, uint64_t cause);
/* `noun` is the plural of what was counted. */
void faults_report(const struct faults *faults, enum quench_severity severity, const char *noun,
                   struct notes *notes);

#endif
