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

  /// The row's shape for messages, with -1 for a dynamic axis.
  Shape row_shape() const;
};

/// The operations that hand back their input when they are off.
inline const std::set<std::string> kDropoutOps = {"dropout", "feature_dropout", "alpha_dropout",
                                                  "feature_alpha_dropout"};

/// A module that may draw while training, and that `dropcast.export` has left in eval mode.
struct KeptModule {
  std::string name;
  std::string why;
};

struct Model {
  Graph graph;
  std::vector<std::string> output_names;  ///< One for each of `graph.outputs`.
  std::vector<ValueId> unwanted_outputs;  ///< Those that the user has left out.
  /// Whether the graph is known to hold every draw of training mode, at its rate.
  bool has_training_rates = false;
  bool is_our_export = false;
  std::vector<KeptModule> kept_in_eval;
  /// Whether the file says that its module, or a traced part of it, was in eval mode.
  bool is_flagged_as_eval = false;
  /// The ops after which, if they were off, the file confuses their result with their input.
  std::set<std::string> tangled_ops;
  /// For a graph recorded with modules switched to training mode: records what `eval()` computes.
  std::function<Graph()> record_evaluation;
};

/// What a file says about the batch sizes that its graph takes.
struct Batches {
  bool may_vary = true;
  /// The sizes to try if it turns out to take only one, the likeliest first.
  Shape fixed;
  bool is_traced = false;  ///< `fixed` is the size of the example that it was traced on.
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
  virtual Batches batches() const = 0;
  /// The graph for inputs of just the shapes of `examples`: a batch for each of `inputs()`, or an
  /// undefined tensor for an optional one that is left out. Its inputs are the defined ones.
  virtual Model model(const Tensors& examples) const = 0;
  /// The same with other values for some weights, which keep their shapes. Only for an export.
  virtual std::unique_ptr<ModelFile> with_weights(const std::vector<std::string>& names,
                                                  const Tensors& values) const;
};

/// Tells the format from the content, and refuses anything else, saying what it is.
std::unique_ptr<ModelFile> open_model(const std::filesystem::path& path, at::Device device);
/// For the content of such a file.
std::unique_ptr<ModelFile> open_model(std::istream& content, at::Device device);

/// Refuses an operation that a model must not contain, given its qualified name.
void check_allowed(const std::string& op_name);

}  // namespace dropcast
