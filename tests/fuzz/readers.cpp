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

/// An archive's checksums would stop nearly every change, so a graph or a pickle is put into a
/// fresh one, beside the numbers that the seed has.
std::string in_archive(const char* seed_path, const char* record, std::string_view content) {
  std::string archive;
  caffe2::serialize::PyTorchStreamReader seed(seed_path);
  caffe2::serialize::PyTorchStreamWriter writer([&](const void* bytes, size_t n_bytes) {
    archive.append(bytes == nullptr ? std::string(n_bytes, '\0')
                                    : std::string(static_cast<const char*>(bytes), n_bytes));
    return n_bytes;
  });
  writer.writeRecord(record, content.data(), content.size());
  for (const std::string& name : seed.getAllRecords()) {
    const auto [bytes, n_bytes] = seed.getRecord(name);
    if (name.starts_with("data/")) writer.writeRecord(name, bytes.get(), n_bytes);
  }
  writer.writeEndOfFile();
  return archive;
}

std::string file_for(std::string_view bytes) {
  if (bytes.starts_with("{\"")) return in_archive("model.pt2", "models/model.json", bytes);
  if (bytes.starts_with('\x80')) return in_archive("tensors.pt", "data.pkl", bytes);
  return std::string(bytes);
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  static const std::string path = fmt::format("/proc/self/fd/{}", ::memfd_create("input", 0));
  std::ofstream(path, std::ios::binary) << file_for({data, size});
  allow_refusal([&] {
    const auto source = dropcast::open_source(path, {"input", {}, "x"});
    if (c10::multiply_integers(source->row_shape()) > 1 << 20) return;
    const dropcast::Range rows{0, std::min<int64_t>(source->n_rows(), 3)};
    source->read_into(rows, source->read(rows));
    source->row_names({source->n_rows() - 1, source->n_rows()});
  });
  allow_refusal([&] { dropcast::read_row_list(path, 100); });
  allow_refusal([&] { dropcast::open_model(path, at::kCPU); });
  return 0;
}
