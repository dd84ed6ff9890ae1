#include "data/array_store.h"

#include "data/npy.h"

namespace dropcast {

void ArrayStore::create(const std::string& name, const Shape& shape, at::ScalarType dtype) {
  const std::scoped_lock lock(mutex_);
  if (outputs_.contains(name)) return;
  File file = File::update(path_of(name));
  const std::string header = npy_header(shape, dtype);
  file.write_at(0, header.data(), std::ssize(header));
  if (shape[0] != kOpenEnded)
    file.resize(std::ssize(header) +
                c10::multiply_integers(shape) * static_cast<int64_t>(c10::elementSize(dtype)));
  outputs_.emplace(name, Output{std::move(file), std::ssize(header), dtype, shape});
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

void ArrayStore::close_ends(int64_t n_rows) {
  const std::scoped_lock lock(mutex_);
  for (auto& [name, output] : outputs_) {
    if (output.shape[0] != kOpenEnded) continue;
    output.shape[0] = n_rows;
    const std::string header = npy_header(output.shape, output.dtype, output.data_offset);
    output.file.write_at(0, header.data(), std::ssize(header));
  }
}

at::Tensor ArrayStore::read_at(const std::string& name, int64_t element, int64_t n_elements) const {
  const Source& source = (*this)[name];
  const File& file = *source.files().at(0);
  at::Tensor values = at::empty({n_elements}, source.dtype());
  // The elements are the last of the file.
  const int64_t n_from_there = c10::multiply_integers(source.shape()) - element;
  file.read_at(file.size() - n_from_there * values.element_size(), values.data_ptr(),
               static_cast<int64_t>(values.nbytes()));
  return values;
}

void ArrayStore::remove(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  outputs_.erase(name);
  sources_.erase(name);
  std::error_code ignored;
  std::filesystem::remove(path_of(name), ignored);
}

void ArrayStore::clear() {
  while (!outputs_.empty()) remove(std::string(outputs_.begin()->first));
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

at::Tensor read_samples(const ArrayStore& store, const std::string& name, Range rows) {
  const Shape& shape = store[name].shape();
  const int64_t n_values = c10::multiply_integers(at::IntArrayRef(shape).slice(2));
  Tensors samples;
  for (int64_t sample = 0; sample < shape[0]; ++sample)
    samples.push_back(
        store.read_at(name, (sample * shape[1] + rows.begin) * n_values, rows.size() * n_values));
  return at::stack(samples).view({shape[0], rows.size(), n_values});
}

void for_each_chunk(const Source& source, const std::function<void(Range)>& visit) {
  constexpr int64_t kChunkElements = 1 << 16;
  const int64_t length = ceil_div(kChunkElements, c10::multiply_integers(source.row_shape()) + 4);
  const Range rows{0, source.n_rows()};
  for (int64_t chunk = 0; chunk * length < rows.end; ++chunk) visit(rows.piece(chunk, length));
}

}  // namespace dropcast
