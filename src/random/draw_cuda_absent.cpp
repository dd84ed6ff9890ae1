#include "random/draw_cuda.h"
#include "support/errors.h"

namespace dropcast {

void drop_cuda(const Draw& /*draw*/, const Drop& /*drop*/, c10::ScalarType /*dtype*/,
               const void* /*input*/, void* /*output*/) {
  fail("this build has no CUDA");
}

void uniform_cuda(const Draw& /*draw*/, float* /*output*/) { fail("this build has no CUDA"); }

}  // namespace dropcast
