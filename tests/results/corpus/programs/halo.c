/* A solver on MPI whose last rank fails in the way that its argument names. */
#include <assert.h>
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(int argc, char **argv) {
    int rank, size, cells[4] = {0};
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (rank == 0) printf("grid 64x64 on %d ranks\nmax error: 1.2e-09\n", size);
    fflush(stdout);
    MPI_Barrier(MPI_COMM_WORLD);
    if (!strcmp(argv[1], "truncate")) {
        if (rank == 0) MPI_Send(cells, 4, MPI_INT, size - 1, 0, MPI_COMM_WORLD);
        if (rank == size - 1) MPI_Recv(cells, 2, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    if (rank == size - 1) {
        if (!strcmp(argv[1], "abort")) {
            fprintf(stderr, "CFL number 1.7 exceeds 1 in cell (3,9)\n");
            MPI_Abort(MPI_COMM_WORLD, 3);
        }
        if (!strcmp(argv[1], "segfault")) *(volatile int *)0 = 1;
        if (!strcmp(argv[1], "assert")) assert(size == 99);
        if (!strcmp(argv[1], "killed")) raise(SIGKILL);
        if (!strcmp(argv[1], "rank")) MPI_Send(cells, 1, MPI_INT, 7, 0, MPI_COMM_WORLD);
        if (!strcmp(argv[1], "exit")) {
            fprintf(stderr, "ERROR: cannot open mesh.h5\n");
            exit(2);
        }
    }
    MPI_Barrier(MPI_COMM_WORLD);
    return MPI_Finalize();
}
