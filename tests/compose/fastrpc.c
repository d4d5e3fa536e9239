/* Stands in for the NPU driver's allocator, with memory files. */
#define _GNU_SOURCE
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { SYSTEM_HEAP = 25, CACHED = 1, MOST = 64 };
static struct { void *data; int fd, size; } blocks[MOST];
static atomic_int made;
atomic_int live;

void *rpcmem_alloc(int heap, uint32_t flags, int size) {
    int index = made++;
    if (heap != SYSTEM_HEAP || flags != CACHED || index >= MOST) return NULL;
    int fd = memfd_create("rpcmem", MFD_CLOEXEC);
    if (ftruncate(fd, size)) return NULL;
    blocks[index].fd = fd;
    blocks[index].size = size;
    blocks[index].data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    live++;
    return memset(blocks[index].data, 0xAB, size);
}

static int find(void *data) {
    int index = 0;
    while (blocks[index].data != data) index++;
    return index;
}

int rpcmem_to_fd(void *data) { return blocks[find(data)].fd; }

void rpcmem_free(void *data) {
    int index = find(data);
    blocks[index].data = NULL;
    munmap(data, blocks[index].size);
    close(blocks[index].fd);
    live--;
}
