/* Integrates 4 / (1 + x^2) from 0 to 1 over all ranks, and fails unless the sum is pi.
 *
 * Its argument is the number of ranks to expect. A launcher that does not match the MPI library
 * starts each rank in a world of its own, where the sum is still right.
 */
#include <math.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { SLICES = 1000000 };

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);

    double part = 0, sum;
    for (int slice = rank; slice < SLICES; slice += ranks) {
        double x = (slice + 0.5) / SLICES;
        part += 4 / (1 + x * x) / SLICES;
    }
    MPI_Allreduce(&part, &sum, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0) printf("%d ranks: pi is %.8f\n", ranks, sum);

    MPI_Finalize();
    return argc == 2 && ranks == atoi(argv[1]) && fabs(sum - M_PI) < 1e-9 ? EXIT_SUCCESS : EXIT_FAILURE;
}
