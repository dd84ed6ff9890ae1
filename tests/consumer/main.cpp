// consumer MODEL FOLDER runs dropcast on all ranks but the last, which stays free for other work.

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/ops/ones.h>
#include <dropcast/dropcast.h>
#include <mpi.h>

#include <iostream>

int main(int argc, char** argv) {
  int level = 0, rank = 0, size = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  MPI_Comm own = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank < size - 1 ? 0 : MPI_UNDEFINED, rank, &own);
  if (own != MPI_COMM_NULL) {
    dropcast::Settings settings;
    settings.model = argv[1];
    settings.data.inputs = {dropcast::input(at::ones({4, 1, 8, 8}))};
    settings.out = argv[2];
    settings.threads = 1;
    at::set_num_threads(2);
    const int n_threads = at::get_num_threads();
    dropcast::run(settings, MPI_Comm_c2f(own));
    // LibTorch's settings are the program's own again.
    const at::Context& flags = at::globalContext();
    if (at::get_num_threads() != n_threads || !flags.allowTF32CuDNN() || flags.deterministicCuDNN())
      MPI_Abort(own, 1);
    if (rank == 0) std::cout << dropcast::load(settings.out, "mean").sum().item<float>() << '\n';
  }
  MPI_Finalize();
}
