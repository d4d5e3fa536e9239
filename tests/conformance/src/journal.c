/* The record of calls and of breaches: one growing text, a JSON array a line. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "conformance.h"

typedef struct {
    char *text;
    size_t size, room;
} Text;

static Text journal, breaches;

__attribute__((format(printf, 2, 3))) static void append(Text *to, const char *format, ...) {
    enum { LONGEST = 200 };
    if (to->size + LONGEST > to->room) to->text = realloc(to->text, to->room = 2 * to->room + 4096);
    va_list arguments;
    va_start(arguments, format);
    to->size += vsnprintf(to->text + to->size, LONGEST, format, arguments);
    va_end(arguments);
}

/* Count a broken rule, and fail the call with `status` unless that is 0. */
void breach(Call *call, const char *rule, Status status) {
    append(&breaches, "%s in %s\n", rule, call->name);
    if (!call->status) call->status = status;
}

/* Calls overlap, so each line holds one fact: [call, name, value]. Bytes are written in hex. */
void note(Call *call, const char *name, uint64_t value) {
    if (call->journaled)
        append(&journal, "[%" PRId64 ",\"%s\",%" PRIu64 "]\n", call->id, name, value);
}

void note_bytes(Call *call, const char *name, const void *data, size_t size) {
    if (!call->journaled || !data) return;
    append(&journal, "[%" PRId64 ",\"%s\",\"", call->id, name);
    for (size_t i = 0; i < size; i++) append(&journal, "%02x", ((const uint8_t *)data)[i]);
    append(&journal, "\"]\n");
}

void note_text(Call *call, const char *name, const char *text) {
    if (text) note_bytes(call, name, text, strlen(text));
}

void note_config(Call *call, uint32_t option, const void *data, size_t size) {
    char name[16];
    snprintf(name, sizeof name, "%" PRIu32, option);
    note_bytes(call, name, data, size);
}

void note_configs(Call *call, Kind kind, const Config **configs) {
    /* A custom config does not give its size: these are the sizes of HTP's. */
    static const size_t custom[KINDS] = {
        [BACKEND] = 8, [DEVICE] = 16, [CONTEXT] = 24, [GRAPH] = 56};
    for (; configs && *configs; configs++) {
        const Config *config = *configs;
        uint32_t option = config->option;
        if (option == 0) note_config(call, option, config->pointer, custom[kind]);
        else if (kind == CONTEXT && (option == 5 || option == 10)) /* lists of graph names */
            for (const char *const *name = config->pointer; *name; name++)
                note_config(call, option, *name, strlen(*name));
        else if ((kind == BACKEND && option == 2) || (kind == CONTEXT && option == 3))
            note_config(call, option, config->pointer, strlen(config->pointer));
        else note_config(call, option, &config->value, sizeof config->value);
    }
}

void journal_begin(Call *call, Handle handle) {
    call->journaled = settings.journaling;
    note_text(call, "function", call->name);
    note(call, "handle", (uintptr_t)handle);
    note(call, "thread", syscall(SYS_gettid));
    note(call, "began", microseconds());
}

void journal_end(Call *call) {
    note(call, "ended", microseconds());
    note(call, "status", call->status);
}

/* Copy as much as fits of the breaches, or else of the journal, and give the whole size. */
EXPORT int64_t conformance_read(int64_t of_breaches, char *into, int64_t room) {
    lock();
    const Text *from = of_breaches ? &breaches : &journal;
    int64_t size = from->size;
    if (size && room) memcpy(into, from->text, size < room ? size : room);
    unlock();
    return size;
}
