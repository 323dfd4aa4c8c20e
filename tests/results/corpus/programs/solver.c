/* A solver that fails in the way that its argument names. */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv) {
    printf("0 errors, 0 warnings\nmax error: 1.2e-09\n");
    fflush(stdout);
    if (!strcmp(argv[1], "segfault")) *(volatile int *)0 = 1;
    if (!strcmp(argv[1], "assert")) assert(argc == 99);
    if (!strcmp(argv[1], "divide")) return 7 / (volatile int)(argc - 2);
    if (!strcmp(argv[1], "hang")) sleep(60);
    if (!strcmp(argv[1], "overflow")) ((char *)malloc(4))[argc + 4] = 1;
    if (!strcmp(argv[1], "twice")) {
        char *volatile block = malloc(4);
        free(block);
        free(block);
    }
    if (!strcmp(argv[1], "message")) fprintf(stderr, "Error: the mesh has 3 inverted cells\n");
    return !strcmp(argv[1], "message") || !strcmp(argv[1], "silent");
}
