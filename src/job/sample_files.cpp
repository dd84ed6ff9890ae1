#include "job/sample_files.h"

namespace dropcast {
namespace {

const std::string kByRow = ".by_row";

}  // namespace

std::vector<std::pair<std::string, Shape>> sample_arrays(const Task& task, const SetInfo& set) {
  auto arrays = task.samples();
  if (!set.is_main()) arrays = {{set.prefix + arrays[0].first, arrays[0].second}};
  return arrays;
}

SampleFiles::SampleFiles(ArrayStore& store, const CompiledModel& model, SetInfo set)
    : store_(store),
      parts_(model.parts()),
      set_(std::move(set)),
      n_samples_(model.grid.n_members * model.grid.n_samples),
      arrays_(sample_arrays(model.task(), set_)) {}

void SampleFiles::write(Range rows, int64_t part, Range samples, const at::Tensor& values) const {
  int64_t offset = 0;
  for (const auto& [name, shape] : arrays_) {
    const int64_t n_values = c10::multiply_integers(shape);
    const at::Tensor own = values.slice(2, offset, offset + n_values);
    offset += n_values;
    if (set_.is_open_ended()) {
      write_by_row(name + kByRow, shape, rows, samples, own);
      continue;
    }
    store_.create(name, with_rows(n_samples_, with_rows(set_.n_rows, shape)), values.scalar_type());
    const at::Tensor by_sample = own.transpose(0, 1).contiguous();
    const int64_t n_at_once = parts_.divides_rows() ? 1 : rows.size();
    const int64_t first_value = parts_.divides_rows() ? parts_.first_token(part) * shape.back() : 0;
    for (int64_t i = 0; i < samples.size(); ++i) {
      for (int64_t row = 0; row < rows.size(); row += n_at_once) {
        store_.write_at(
            name, ((samples.begin + i) * set_.n_rows + rows.begin + row) * n_values + first_value,
            by_sample[i].narrow(0, row, n_at_once));
      }
    }
  }
}

void SampleFiles::write_by_row(const std::string& name, const Shape& shape, Range rows,
                               Range samples, const at::Tensor& values) const {
  store_.create(name, with_rows(kOpenEnded, with_rows(n_samples_, shape)), values.scalar_type());
  if (samples.size() == n_samples_) return store_.write(name, rows.begin, values);
  for (int64_t row = 0; row < rows.size(); ++row)
    store_.write_at(name, ((rows.begin + row) * n_samples_ + samples.begin) * values.size(2),
                    values[row]);
}

void SampleFiles::close() const {
  for (const auto& [name, shape] : arrays_) {
    if (!store_.has(name + kByRow)) continue;
    const Range all{0, store_[name + kByRow].n_rows()};
    const int64_t n_values = c10::multiply_integers(shape);
    store_.create(name, with_rows(n_samples_, with_rows(all.end, shape)),
                  store_[name + kByRow].dtype());
    // A block is whole rows or some samples of one, so it lies in one piece.
    const int64_t n_rows = ceil_div(kValuesAtOnce, n_samples_ * n_values);
    const int64_t n_samples = n_rows > 1 ? n_samples_ : ceil_div(kValuesAtOnce, n_values);
    for (int64_t i = 0; i * n_rows < all.end; ++i) {
      for (int64_t j = 0; j * n_samples < n_samples_; ++j) {
        const Range rows = all.piece(i, n_rows);
        const Range samples = Range{0, n_samples_}.piece(j, n_samples);
        const at::Tensor block =
            store_
                .read_at(name + kByRow, (rows.begin * n_samples_ + samples.begin) * n_values,
                         rows.size() * samples.size() * n_values)
                .view({rows.size(), samples.size(), n_values});
        for (int64_t k = 0; k < samples.size(); ++k)
          store_.write_at(name, ((samples.begin + k) * all.end + rows.begin) * n_values,
                          block.select(1, k));
      }
    }
    store_.remove(name + kByRow);
  }
}

}  // namespace dropcast
