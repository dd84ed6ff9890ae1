#include <c10/core/InferenceMode.h>
#include <gtest/gtest.h>

#include "cluster/world.h"

int main(int argc, char** argv) {
  const dropcast::MpiSession mpi;
  const c10::InferenceMode inference;
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
