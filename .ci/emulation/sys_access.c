/* Preloaded under qemu 7.2, whose open() looks in the emulated root and whose access() does not.
 * Qualcomm's libraries could otherwise never find the board's id under /sys. */
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

int access(const char *path, int mode) {
    if (strncmp(path, "/sys/", strlen("/sys/")) != 0) return faccessat(AT_FDCWD, path, mode, 0);
    int opened = open(path, O_RDONLY);
    if (opened < 0) return -1;
    close(opened);
    return 0;
}
