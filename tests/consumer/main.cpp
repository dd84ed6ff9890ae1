#include <ATen/ops/ones.h>
#include <dropcast/dropcast.h>
#include <mpi.h>

#include <iostream>

int main(int argc, char** argv) {
  int level = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
  dropcast::Settings settings;
  settings.model = argv[1];
  settings.data.inputs = {dropcast::input(at::ones({4, 12}))};
  settings.out = argv[2];
  dropcast::run(settings, MPI_Comm_c2f(MPI_COMM_WORLD));
  std::cout << dropcast::load(settings.out, "mean").sum().item<float>() << '\n';
  MPI_Finalize();
}
