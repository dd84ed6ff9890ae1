#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "data/voxel_space.h"
#include "dropcast/settings.h"
#include "support/file.h"
#include "support/tensors.h"

namespace dropcast {

using FilePtr = std::shared_ptr<const File>;

/// The number of rows of a source whose end shows only when it is read. It is over the limit.
constexpr int64_t kOpenEnded = int64_t{1} << 32;

/// An array, on disk as a rule, with its rows along axis 0. Any number of threads may read at once.
class Source {
 public:
  virtual ~Source() = default;

  virtual const Shape& shape() const = 0;
  virtual at::ScalarType dtype() const = 0;
  /// A contiguous CPU tensor.
  virtual at::Tensor read(Range rows) const = 0;
  /// Into a contiguous tensor of this dtype, with as many elements.
  virtual void read_into(Range rows, const at::Tensor& target) const {
    target.copy_(read(rows).view(target.sizes()));
  }
  /// One row at its own size, which may differ from the first's, and in any dtype and layout.
  virtual at::Tensor read_case(int64_t row) const { return read({row, row + 1})[0]; }
  /// Where the voxels of that lie, if it knows. For a stream, only of the row last read.
  virtual std::optional<VoxelSpace> space(int64_t /*row*/) const { return {}; }
  /// A hash of the content. Refuses content that differs from a checksum stored with it.
  virtual std::string digest() const = 0;
  /// For images: a hash of the names alone, and the sum of hashes of these rows' content and
  /// places. `digest` must have come first. A stream has the second, for rows that have been read.
  virtual std::string names_digest() const { return {}; }
  virtual uint64_t rows_digest(const at::Tensor& /*indices*/) const { return 0; }

  /// The open files that hold the array: the one named, then any that it links to.
  virtual std::vector<FilePtr> files() const { return {}; }
  /// What the user calls these rows, if the source knows: file names, or a table's ids.
  virtual std::vector<std::string> row_names(Range /*rows*/) const { return {}; }
  /// For labels that are the places of folders in sorted order: the names of those.
  virtual std::vector<std::string> class_names() const { return {}; }
  /// A table's row is a list of numbers, which takes any shape with as many.
  virtual bool is_flat() const { return false; }
  virtual bool is_images() const { return false; }
  /// Whether reads take turns, so that more threads would gain nothing.
  virtual bool is_sequential() const { return false; }

  /// Whether its rows are made as they are read, so that each should be read once, and in order.
  /// Its `digest` then says nothing of them.
  virtual bool is_stream() const { return false; }
  /// Whether a row can be read after later ones.
  virtual bool can_go_back() const { return true; }
  /// Tells it which rows will be read, in that order, if that is not all of them.
  virtual void expect(const at::Tensor& /*indices*/) const {}

  int64_t n_rows() const { return shape().at(0); }
  at::IntArrayRef row_shape() const { return at::IntArrayRef(shape()).slice(1); }
  /// The rows with these int64 indices, in their order. If the source is open-ended, only those
  /// that it has.
  virtual at::Tensor gather(const at::Tensor& indices) const;
};

/// Those that the caller holds, by the names that stand in the settings in place of paths.
using Sources = std::map<std::string, std::shared_ptr<const Source>>;

/// int64 indices as stretches of neighbours.
std::vector<Range> runs_of(const at::Tensor& indices);

/// "data.npz:x" or "table.csv:age,height", as a file and what to take from it.
struct Location {
  std::filesystem::path path;
  std::string key;

  /// A path that exists is taken whole, even with a colon in it.
  static Location of(const std::filesystem::path& text);
};

/// What a reader needs to know beside the location.
struct ReadRequest {
  std::string role;  ///< Such as "input" or "labels", which some formats read differently.
  ReadSettings settings;
  /// The key to try where none is given and the file holds several arrays.
  std::string likely_key;
  /// The table's columns that are taken by the labels, so are no features.
  std::string taken_columns;
  std::vector<std::string> class_names;  ///< A label in a table, or a folder, may have one.
  int64_t n_channels = 0;                ///< That the model takes, if it says.
  bool has_pixel_labels = false;         ///< A folder of labels holds masks, not classes.
  std::vector<std::string> image_names;  ///< Those that the masks belong to, if they have names.
};

/// Tells the format from the content. Refuses an array without rows.
std::unique_ptr<Source> open_source(const std::filesystem::path& location,
                                    const ReadRequest& request);

/// The array that the user means among those that a file holds.
std::string choose_key(const std::vector<std::string>& keys, const Location& location,
                       const ReadRequest& request);

/// For a tensor that the caller holds.
std::unique_ptr<Source> wrap_tensor(const at::Tensor& tensor,
                                    std::vector<std::string> class_names = {});

}  // namespace dropcast
