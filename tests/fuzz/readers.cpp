// Feeds one file to the readers that dropcast has written itself. tests/fuzz/run.sh builds it.

#include <caffe2/serialize/inline_container.h>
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

/// An archive's checksums would stop nearly every change, so a graph is put into a fresh one.
std::string with_graph(std::string_view graph) {
  std::string archive;
  caffe2::serialize::PyTorchStreamReader seed("model.pt2");
  caffe2::serialize::PyTorchStreamWriter writer([&](const void* bytes, size_t n_bytes) {
    archive.append(bytes == nullptr ? std::string(n_bytes, '\0')
                                    : std::string(static_cast<const char*>(bytes), n_bytes));
    return n_bytes;
  });
  writer.writeRecord("models/model.json", graph.data(), graph.size());
  for (const std::string& name : seed.getAllRecords()) {
    const auto [bytes, n_bytes] = seed.getRecord(name);
    if (name.starts_with("data/")) writer.writeRecord(name, bytes.get(), n_bytes);
  }
  writer.writeEndOfFile();
  return archive;
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  static const std::string path = fmt::format("/proc/self/fd/{}", ::memfd_create("input", 0));
  const std::string_view bytes(data, size);
  std::ofstream(path, std::ios::binary)
      << (bytes.starts_with("{\"") ? with_graph(bytes) : std::string(bytes));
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
