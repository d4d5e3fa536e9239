/* Named points where a test can hold, delay or fail the calls that pass. */
#include <stdlib.h>
#include <string.h>

#include "conformance.h"

typedef struct {
    char point[48];
    int64_t holds; /* this and `failures` count down; -1 is for ever */
    bool deaf;
    int64_t shortest, longest;
    int64_t skips, failures;
    Status status;
} Rule;

static Rule rules[SLOT_LIMIT];
static unsigned seed;

static Rule *rule_for(const char *point) {
    Rule *rule = rules;
    while (rule->point[0] && strcmp(rule->point, point)) rule++;
    if (!rule->point[0]) strncpy(rule->point, point, sizeof rule->point - 1);
    return rule;
}

static bool take(int64_t *count) { return *count < 0 || (*count > 0 && (*count)--); }

static void fail(Call *call, Status status) {
    if (status == (Status)-1) abort(); /* the controller's CRASH */
    call->status = status;
    if (status == RESTARTED || status == RESTART_FAILED) restart(status == RESTART_FAILED);
}

void inject_failure(Call *call, const char *point) {
    Rule *rule = rule_for(point);
    if (rule->failures && !take(&rule->skips) && take(&rule->failures)) fail(call, rule->status);
}

static void hold(Call *call, const char *point, bool deaf) {
    call->held_at = point;
    call->deaf |= deaf;
    while (call->held_at && !stopped(call)) await_change(call->deaf ? 0 : call->expires);
    call->held_at = NULL;
    if (call->released_with) fail(call, call->released_with);
}

static void delay(Call *call, const Rule *rule) {
    int64_t end = microseconds() + rule->shortest;
    end += rand_r(&seed) % (rule->longest - rule->shortest + 1);
    while (!stopped(call) && microseconds() < end)
        await_change(call->expires && call->expires < end && !call->deaf ? call->expires : end);
}

bool pass(Call *call, const char *point) {
    if (call->status) return false;
    Rule *rule = rule_for(point);
    if (take(&rule->holds)) hold(call, point, rule->deaf);
    if (!call->status && rule->longest) delay(call, rule);
    if (!call->status && stopped(call)) call->status = call->stop;
    if (!call->status) inject_failure(call, point);
    return !call->status;
}

EXPORT void conformance_hold(const char *point, int64_t count, int64_t deaf) {
    lock();
    Rule *rule = rule_for(point);
    rule->holds = count;
    rule->deaf = deaf;
    unlock();
}

EXPORT void conformance_delay(const char *point, int64_t shortest, int64_t longest) {
    lock();
    Rule *rule = rule_for(point);
    rule->shortest = shortest;
    rule->longest = longest;
    unlock();
}

EXPORT void conformance_fail(const char *point, int64_t status, int64_t skips, int64_t count) {
    lock();
    Rule *rule = rule_for(point);
    rule->status = status;
    rule->skips = skips;
    rule->failures = count;
    unlock();
}

EXPORT int64_t conformance_failures_left(const char *point) {
    lock();
    int64_t left = rule_for(point)->failures;
    unlock();
    return left;
}

EXPORT int64_t conformance_held(const char *point, int64_t *ids, double *tags, int64_t room) {
    int64_t count = 0;
    lock();
    for (Call *call = calls; call && count < room; call = call->next) {
        if (!call->held_at || strcmp(call->held_at, point)) continue;
        ids[count] = call->id;
        tags[count++] = call->tag;
    }
    unlock();
    return count;
}

EXPORT void conformance_release(int64_t id, int64_t status) {
    lock();
    for (Call *call = calls; call; call = call->next) {
        if (call->id != id || !call->held_at) continue;
        call->held_at = NULL;
        call->released_with = status;
    }
    wake();
    unlock();
}

/* Stop holding at one point, or with NULL at all of them. */
EXPORT void conformance_resume(const char *point) {
    lock();
    for (Rule *rule = rules; rule->point[0]; rule++)
        if (!point || !strcmp(rule->point, point)) rule->holds = 0;
    for (Call *call = calls; call; call = call->next)
        if (call->held_at && (!point || !strcmp(call->held_at, point))) call->held_at = NULL;
    wake();
    unlock();
}
