#include <mpi.h>
#include <signal.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 1 && argc > 1) raise(SIGSEGV);
    if (rank == 1) MPI_Abort(MPI_COMM_WORLD, 3);
    pause(); /* a barrier would spin */
}
