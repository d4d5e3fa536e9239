/* The operating system's loader. */

void *dlopen(const char *, int);
char *dlerror(void);
void *LoadLibraryExW(const wchar_t *, void *, uint32_t);
