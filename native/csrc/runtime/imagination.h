/* Works out how long threads that the machine lacks would take. numoe.h describes an NmImagination. */
#pragma once
#include "runtime/phase.h"

/* Does and times every piece, and moves the imagined clock to when the last imagined thread would finish. */
void imagine_job(NmImagination *imagination, const Phase *phases, int count, void *scratch);

/* Counts the time since the last job, or the last call, as serial. */
int64_t imagined_clock(NmImagination *imagination);
