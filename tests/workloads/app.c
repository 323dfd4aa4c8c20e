/* A sum over all ranks, in which the last rank meets the fault that the argument names. */
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int read_mesh(const char *fault) {
    if (!strcmp(fault, "abort")) MPI_Abort(MPI_COMM_WORLD, 3);
    if (!strcmp(fault, "segfault")) return *(volatile int *)0;
    if (!strcmp(fault, "hang")) sleep(600);
    return 1;
}

int main(int argc, char **argv) {
    int rank, ranks, total;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    MPI_Allreduce(&rank, &total, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD); /* connects the ranks, as in a real run */
    fclose(fopen("ready", "w"));
    int one = read_mesh(rank == ranks - 1 ? argv[argc - 1] : "none");
    MPI_Allreduce(&one, &total, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0) printf("%d ranks\n", total);
    return MPI_Finalize();
}
