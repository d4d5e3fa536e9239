/* QNN's log callback. It comes on any thread, even after Python has shut down, and has no user
 * data: so it only formats the line into one process-wide list, which Python empties. */
#include "core.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_LINES = 8192 }; /* past this the oldest go: the reason for a failure comes last */

typedef struct entry { struct entry *next; aq_log_line line; } entry;

static aq_mutex lock = AQ_MUTEX_INIT;
static entry *head, *tail;
static int count;

static entry *pop(void) {
    entry *first = head;
    if (first) {
        head = first->next;
        count--;
    }
    return first;
}

static void logged(const char *format, uint32_t level, uint64_t timestamp, va_list arguments) {
    (void)timestamp; /* on a clock of the backend's choosing */
    entry *added = format ? calloc(1, sizeof *added) : NULL;
    if (!added) return;
    added->line.time = aq_now();
    added->line.level = level;
    vsnprintf(added->line.text, sizeof added->line.text, format, arguments);
    aq_lock(&lock);
    *(head ? &tail->next : &head) = added;
    tail = added;
    if (++count > MAX_LINES) free(pop());
    aq_unlock(&lock);
}

aq_function aq_log_callback(void) { return (aq_function)logged; }

int aq_log_has_lines(void) {
    aq_lock(&lock);
    int any = head != NULL;
    aq_unlock(&lock);
    return any;
}

int aq_log_take(aq_log_line *line) {
    aq_lock(&lock);
    entry *first = pop();
    aq_unlock(&lock);
    if (!first) return 0;
    *line = first->line;
    free(first);
    return 1;
}
