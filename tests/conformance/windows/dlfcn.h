/* Declared by hand, since windows.h takes many of the names that the backend uses. */
__declspec(dllimport) void *LoadLibraryExA(const char *path, void *file, unsigned long flags);
__declspec(dllimport) void *GetProcAddress(void *library, const char *name);

#define dlopen(path, flags) LoadLibraryExA(path, NULL, 8 /* look in its own folder */)
#define dlsym GetProcAddress
