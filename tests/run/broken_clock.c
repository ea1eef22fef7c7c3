// Preloaded, it makes the clock fail in the supervisor's sampling thread, from that thread's tenth look at it.
#define _GNU_SOURCE
#include <errno.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    static __thread int looks;
    char name[16] = "";
    prctl(PR_GET_NAME, name);
    if (syscall(SYS_gettid) != getpid() && strcmp(name, "memwarden") == 0 && ++looks >= 10) {
        errno = EINVAL;
        return -1;
    }
    return syscall(SYS_clock_gettime, clock, time);
}
