#pragma once

#include <filesystem>
#include <limits>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "model/graph.h"

namespace dropcast {

/// The sizes that one axis of an input may have.
struct AxisSpec {
  int64_t least = 0;
  int64_t most = std::numeric_limits<int64_t>::max();
  int64_t example = 2;

  bool is_fixed() const { return least == most; }
};

/// What a model file says about one input. A TorchScript file gives only the name.
struct InputSpec {
  std::string name;
  std::optional<at::ScalarType> dtype;
  std::optional<std::vector<AxisSpec>> row_axes;  ///< The axes after the first.
  bool is_optional = false;

  bool has_dynamic_length() const {
    return row_axes && !row_axes->empty() && !row_axes->front().is_fixed();
  }
  /// The row's shape for messages, with -1 for a dynamic axis.
  Shape row_shape() const;
};

/// The operations that hand back their input when they are off.
inline const std::set<std::string> kDropoutOps = {"dropout", "feature_dropout", "alpha_dropout",
                                                  "feature_alpha_dropout"};

struct Model {
  Graph graph;
  std::vector<std::string> output_names;  ///< One for each of `graph.outputs`.
  /// The only batch size that the graph accepts, if it has one.
  std::optional<int64_t> fixed_batch;
  /// Whether every rate in the graph is known to be the one used in training.
  bool has_training_rates = false;
  /// The ops after which, if they were off, the file confuses their result with their input.
  std::set<std::string> tangled_ops;
  /// For a graph recorded with modules switched to training mode: what `eval()` computes.
  std::shared_ptr<const Graph> evaluation;
};

/// An opened `torch.export` or TorchScript file, with its weights on one device.
class ModelFile {
 public:
  virtual ~ModelFile() = default;

  virtual std::string format() const = 0;
  virtual const std::vector<InputSpec>& inputs() const = 0;
  /// The type of the weights, which floating inputs take where the file gives no other.
  virtual at::ScalarType float_type() const = 0;
  /// For a file without shapes: lines on what can be said of it without any input.
  virtual std::string outline() const { return {}; }
  /// The graph for inputs like `examples`: a few rows of each of `inputs()`, or an undefined tensor
  /// for an optional one that is left out. Its inputs are the defined ones.
  virtual Model model(const Tensors& examples) const = 0;
};

/// Tells the format from the content, and refuses anything else, saying what it is.
std::unique_ptr<ModelFile> open_model(const std::filesystem::path& path, at::Device device);

/// Refuses an operation that a model must not contain, given its qualified name.
void check_allowed(const std::string& op_name);

}  // namespace dropcast
