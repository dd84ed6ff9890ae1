// Feeds one file to the readers that dropcast has written itself. tests/fuzz/run.sh builds it.

#include <sys/mman.h>
#include <unistd.h>

#include <fstream>

#include "data/row_list.h"
#include "data/source.h"
#include "dropcast/error.h"
#include "model/model.h"
#include "support/errors.h"

namespace {

template <typename Read>
void allow_refusal(const Read& read) {
  try {
    read();
  } catch (const dropcast::InputError&) {
    return;
  }
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  static const std::string path = fmt::format("/proc/self/fd/{}", ::memfd_create("input", 0));
  std::ofstream(path, std::ios::binary).write(data, static_cast<std::streamsize>(size));
  allow_refusal([&] {
    const auto source = dropcast::open_source(path, {"input", {}, "x"});
    if (c10::multiply_integers(source->row_shape()) > 1 << 20) return;
    source->read({0, std::min<int64_t>(source->n_rows(), 3)});
    source->row_names({source->n_rows() - 1, source->n_rows()});
  });
  allow_refusal([&] { dropcast::read_row_list(path, 100); });
  allow_refusal([&] { dropcast::open_model(path, at::kCPU); });
  return 0;
}
