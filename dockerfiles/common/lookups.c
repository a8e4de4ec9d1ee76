// Preloaded into GCC's preprocessor, this appends to the file $LOOKUPS each path that it asks about; see direct.sh.
#define _GNU_SOURCE
#undef _FORTIFY_SOURCE  // its realpath would clash with the one below
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static FILE *lookups;

// Other compilers look for files in other ways. They leave no lines, and so are always preprocessed.
__attribute__((constructor)) static void begin(void) {
    const char *program = program_invocation_short_name;
    if (strcmp(program, "cc1") && strcmp(program, "cc1plus")) return;
    if (!(lookups = fopen(getenv("LOOKUPS"), "a"))) _exit(1);
}

// Half a list would pass for a whole one.
__attribute__((destructor)) static void end(void) {
    if (lookups && (fflush(lookups) || ferror(lookups))) _exit(1);
}

// The first missing folder stands for the hundreds of headers that are sought in it.
static void cut_after_first_missing_part(char *path) {
    for (char *slash; (slash = strrchr(path, '/')) && slash != path;) {
        *slash = 0;
        if (!access(path, F_OK)) {
            *slash = '/';
            return;
        }
    }
}

static int noting(const char *path, int result) {
    if (!lookups) return result;
    int error = errno;
    char copy[strlen(path) + 1];
    strcpy(copy, path);
    if (result < 0) cut_after_first_missing_part(copy);
    fprintf(lookups, "%s\n", copy);
    errno = error;
    return result;
}

// GCC opens a system header by its canonical path, which hides the links that led there.
static char *noting_links(const char *path, char *result) {
    if (result && strcmp(path, result)) noting(path, 0);
    return result;
}

// glibc has several names for each of the three calls, depending on its version and on how GCC was compiled.
#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
#define OPEN(name) \
    int name(const char *path, int flags, int mode) { return noting(path, REAL(name)(path, flags, mode)); }
#define STAT(name) \
    int name(const char *path, void *info) { return noting(path, REAL(name)(path, info)); }
#define OLD_STAT(name) \
    int name(int abi, const char *path, void *info) { return noting(path, REAL(name)(abi, path, info)); }

OPEN(open)
OPEN(open64)
STAT(stat)
STAT(stat64)
OLD_STAT(__xstat)
OLD_STAT(__xstat64)

char *realpath(const char *path, char *buffer) { return noting_links(path, REAL(realpath)(path, buffer)); }

char *__realpath_chk(const char *path, char *buffer, size_t size) {
    return noting_links(path, REAL(__realpath_chk)(path, buffer, size));
}
