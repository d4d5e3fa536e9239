/* The journal's only system call asks for the thread's id. */
__declspec(dllimport) unsigned long GetCurrentThreadId(void);

#define syscall(number) GetCurrentThreadId()
