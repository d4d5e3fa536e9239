/* There is no shared memory here: every mapping fails. */
#define MAP_FAILED ((void *)-1)
#define mmap(...) MAP_FAILED
#define munmap(...) (void)0
