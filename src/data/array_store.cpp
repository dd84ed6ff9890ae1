#include "data/array_store.h"

#include "data/npy.h"

namespace dropcast {

void ArrayStore::create(const std::string& name, const Shape& shape, at::ScalarType dtype) {
  const std::scoped_lock lock(mutex_);
  if (outputs_.contains(name)) return;
  File file = File::update(path_of(name));
  const std::string header = npy_header(shape, dtype);
  file.write_at(0, header.data(), std::ssize(header));
  file.resize(std::ssize(header) +
              c10::multiply_integers(shape) * static_cast<int64_t>(c10::elementSize(dtype)));
  outputs_.emplace(name, Output{std::move(file), std::ssize(header), dtype});
}

void ArrayStore::write_at(const std::string& name, int64_t element, const at::Tensor& values) {
  std::unique_lock lock(mutex_);
  const Output& output = outputs_.at(name);
  lock.unlock();
  const at::Tensor host = values.to(at::kCPU, output.dtype).contiguous();
  const int64_t offset = output.data_offset + element * host.element_size();
  const auto n_bytes = static_cast<int64_t>(host.nbytes());
  output.file.write_at(offset, host.const_data_ptr(), n_bytes);
  // Else the disk would be idle until a checkpoint, and the job would then wait for all of it.
  constexpr int64_t kLeastSyncedBytes = 1 << 20;
  if (n_bytes >= kLeastSyncedBytes) output.file.start_syncing(offset, n_bytes);
}

void ArrayStore::write(const std::string& name, int64_t first_row, const at::Tensor& rows) {
  write_at(name, first_row * c10::multiply_integers(rows.sizes().slice(1)), rows);
}

void ArrayStore::sync() {
  const std::scoped_lock lock(mutex_);
  for (const auto& entry : outputs_) entry.second.file.sync();
}

bool ArrayStore::has(const std::string& name) const {
  return folder_.empty() ? sources_.contains(name) : std::filesystem::exists(path_of(name));
}

const Source& ArrayStore::operator[](const std::string& name) const {
  const std::scoped_lock lock(mutex_);
  std::unique_ptr<Source>& source = sources_[name];
  if (!source) source = open_source(path_of(name), {"result"});
  return *source;
}

void for_each_chunk(const Source& source, const std::function<void(Range)>& visit) {
  constexpr int64_t kChunkElements = 1 << 16;
  const int64_t length = ceil_div(kChunkElements, c10::multiply_integers(source.row_shape()) + 4);
  const Range rows{0, source.n_rows()};
  for (int64_t chunk = 0; chunk * length < rows.end; ++chunk) visit(rows.piece(chunk, length));
}

}  // namespace dropcast
