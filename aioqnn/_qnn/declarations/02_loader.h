/* The operating system's loader. */

void *dlopen(const char *, int);
char *dlerror(void);
void *LoadLibraryExW(const wchar_t *, void *, uint32_t);
void *dlsym(void *, const char *);
int dladdr(void *, const char *[4]); /* the first is the path of the file that holds the address */
