#include "model/export_file.h"

#include <regex>

#include "model/export_nodes.h"
#include "model/export_schema.h"
#include "support/errors.h"

namespace dropcast {
namespace {

using caffe2::serialize::PyTorchStreamReader;
using nlohmann::json;

json read_json(PyTorchStreamReader& archive, const std::string& name) {
  const auto [data, n_bytes] = archive.getRecord(name);
  const auto* text = static_cast<const char*>(data.get());
  return json::parse(text, text + n_bytes);
}

Shape fixed_sizes(const json& sizes) {
  Shape shape;
  for (const json& size : sizes) shape.push_back(size.at("as_int"));
  return shape;
}

/// The archive's weights and constants by name. Tied ones share their memory.
class WeightStore {
 public:
  WeightStore(PyTorchStreamReader& archive, at::Device device)
      : archive_(archive), device_(device) {
    for (const std::string kind : {"weights", "constants"}) {
      const json index = read_json(archive, fmt::format("data/{0}/model_{0}_config.json", kind));
      for (const auto& [name, entry] : index.at("config").items()) {
        entries_[name] = entry;
        entries_[name]["record"] = "data/" + kind + "/" + entry.at("path_name").get<std::string>();
      }
    }
  }

  at::Tensor load(const std::string& name) {
    const json& entry = entries_.at(name);
    if (entry.at("use_pickle") == true) {
      refuse("the weight {} is a tensor subclass, such as a quantised one, which is not supported",
             name);
    }
    const json& meta = entry.at("tensor_meta");
    const Shape sizes = fixed_sizes(meta.at("sizes"));
    const auto options = at::device(device_).dtype(export_dtype(meta.at("dtype")));
    if (c10::multiply_integers(sizes) == 0) return at::empty(sizes, options);
    // as_strided checks the view against the record's real size.
    return bytes(entry.at("record"))
        .view(options.dtype().toScalarType())
        .as_strided(sizes, fixed_sizes(meta.at("strides")),
                    meta.at("storage_offset").at("as_int").get<int64_t>());
  }

 private:
  const at::Tensor& bytes(const std::string& record) {
    at::Tensor& tensor = records_[record];
    if (!tensor.defined()) {
      auto [data, n_bytes] = archive_.getRecord(record);
      const c10::Storage storage(c10::Storage::use_byte_size_t(), n_bytes, std::move(data));
      tensor = at::empty({0}, at::kByte).set_(storage).to(device_);
    }
    return tensor;
  }

  PyTorchStreamReader& archive_;
  at::Device device_;
  std::map<std::string, json> entries_;
  std::map<std::string, at::Tensor> records_;
};

AxisSpec read_axis(const json& size, const json& ranges) {
  if (size.contains("as_int")) return {size["as_int"], size["as_int"], size["as_int"]};
  const json& expression = size.at("as_expr");
  AxisSpec axis;
  if (expression.at("hint").is_object()) axis.example = expression["hint"].at("as_int");
  static const std::regex symbol("^Symbol\\('(\\w{1,20})'");
  const std::string text = expression.at("expr_str");
  std::smatch match;
  if (std::regex_search(text, match, symbol) && ranges.contains(match.str(1))) {
    const json& range = ranges[match.str(1)];
    // Export records every dynamic size as at least 2, though the graph takes 1 as well.
    if (range.at("min_val").is_number() && range["min_val"] > 2) axis.least = range["min_val"];
    if (range.at("max_val").is_number()) axis.most = range["max_val"];
  }
  return axis;
}

/// Names the leaves of the returned tuples and dicts: "logits", "0", "hidden_states.2".
void name_leaves(const json& tree, const std::string& path, const json& named_tuples,
                 std::vector<std::string>& names) {
  if (tree.at("type").is_null()) {
    names.push_back(path.empty() ? "output" : path);
    return;
  }
  const json& children = tree.at("children_spec");
  json keys = tree.at("context");
  if (keys.is_string()) {
    const std::string context = keys;
    keys = named_tuples.contains(context) ? named_tuples[context].at("field_names")
                                          : json::parse(context, nullptr, false);
  }
  const bool has_keys = keys.is_array() && keys.size() == children.size();
  for (size_t i = 0; i < children.size(); ++i) {
    const json key = has_keys ? keys[i] : json(i);
    const std::string step = key.is_string() ? key.get<std::string>() : key.dump();
    name_leaves(children[i], path.empty() ? step : fmt::format("{}.{}", path, step), named_tuples,
                names);
  }
}

class ExportFile final : public ModelFile {
 public:
  ExportFile(PyTorchStreamReader& archive, at::Device device) {
    const json program = read_json(archive, "models/model.json");
    version_ = program.value("torch_version", "");
    WeightStore weights(archive, device);
    ExportNodes nodes(model_.graph);
    read_inputs(program, weights, nodes);
    nodes.read(program.at("graph_module").at("graph").at("nodes"));
    read_outputs(program.at("graph_module"), nodes);
    if (archive.hasRecord("extra/dropcast.json")) {
      read_notes(read_json(archive, "extra/dropcast.json"));
    } else {
      model_.tangled_ops = kDropoutOps;
    }
    if (version_.starts_with("2.10.") || version_.starts_with("2.11."))
      model_.tangled_ops.erase("dropout");
  }

  std::string format() const override { return "torch.export, PyTorch " + version_; }
  const std::vector<InputSpec>& inputs() const override { return inputs_; }
  at::ScalarType float_type() const override { return at::kFloat; }
  Batches batches() const override {
    return fixed_batch_ ? Batches{false, {*fixed_batch_}} : Batches{};
  }
  Model model(const Tensors& /*examples*/) const override { return model_; }

  std::unique_ptr<ModelFile> with_weights(const std::vector<std::string>& names,
                                          const Tensors& values) const override {
    std::map<std::string, at::Tensor> by_name;
    for (size_t i = 0; i < names.size(); ++i) by_name[names[i]] = values[i];
    auto other = std::make_unique<ExportFile>(*this);
    for (auto& [value, weight] : other->model_.graph.weights) {
      const auto given = by_name.find(weight.name);
      if (given == by_name.end()) continue;
      // The graph's views rely on the strides.
      weight.tensor = given->second.strides() == weight.tensor.strides()
                          ? given->second.to(weight.tensor.device())
                          : at::empty_like(weight.tensor).copy_(given->second);
    }
    return other;
  }

 private:
  void read_notes(const json& notes) {
    model_.is_our_export = true;
    model_.has_training_rates = true;
    for (const json& kept : notes.value("kept_in_eval", json::array()))
      model_.kept_in_eval.push_back({kept.at("module"), kept.at("why")});
  }

  void read_inputs(const json& program, WeightStore& weights, ExportNodes& nodes) {
    for (const json& spec : program.at("graph_module").at("signature").at("input_specs")) {
      const auto& [kind, content] = Tagged(spec);
      if (kind == "constant_input") continue;
      const ValueId value = model_.graph.new_value();
      if (kind == "parameter" || kind == "buffer" || kind == "tensor_constant") {
        const std::string name = content.at(kind + "_name");
        model_.graph.weights[value] = {name, weights.load(name)};
        nodes.bind(content.at("arg").at("name"), Operand::of(value));
      } else if (kind == "user_input" && content.at("arg").contains("as_tensor")) {
        const std::string name = content["arg"]["as_tensor"].at("name");
        add_input(name, program);
        model_.graph.inputs.push_back(value);
        nodes.bind(name, Operand::of(value));
      } else if (kind != "user_input" || !content["arg"].contains("as_none")) {
        refuse("the model takes an input that is not a tensor ({})", content.dump());
      }
    }
    if (inputs_.empty()) refuse("the model takes no tensor as input");
  }

  void add_input(const std::string& name, const json& program) {
    const json& meta = program.at("graph_module").at("graph").at("tensor_values").at(name);
    std::vector<AxisSpec> axes;
    for (const json& size : meta.at("sizes")) {
      axes.push_back(read_axis(size, program.at("range_constraints")));
    }
    if (axes.empty()) refuse("the model's input {} is a single number, so it has no rows", name);
    const auto batch = axes[0].is_fixed() ? std::optional(axes[0].least) : std::nullopt;
    if (batch && *batch < 1) refuse("the model was exported with no rows in its input {}", name);
    if (!inputs_.empty() && batch != fixed_batch_) {
      refuse(
          "the model's inputs {} and {} differ in their first axis. Every input must have the "
          "rows along axis 0; keep other tensors in the model, as buffers",
          inputs_[0].name, name);
    }
    fixed_batch_ = batch;
    axes.erase(axes.begin());
    inputs_.push_back({name, export_dtype(meta.at("dtype")), std::move(axes), false});
  }

  void read_outputs(const json& module, const ExportNodes& nodes) {
    std::vector<std::string> names;
    const std::string tree = module.at("module_call_graph").at(0).at("signature").at("out_spec");
    name_leaves(json::parse(tree).at(1), "",
                module.value("treespec_namedtuple_fields", json::object()), names);
    size_t leaf = 0;
    for (const json& spec : module.at("signature").at("output_specs")) {
      const auto& [kind, content] = Tagged(spec);
      if (kind == "buffer_mutation" || kind == "parameter_mutation") {
        restore_write(content, nodes);
      } else if (kind == "user_output") {
        const std::string& name = names.at(leaf++);
        if (!content.at("arg").contains("as_tensor")) continue;
        model_.graph.outputs.push_back(nodes.operand(content["arg"]).value);
        model_.output_names.push_back(name);
      }
    }
    if (model_.graph.outputs.empty()) refuse("the model returns no tensor");
  }

  /// A decomposed export returns a buffer's new content. As a write, it meets the same checks as
  /// in any other file.
  void restore_write(const json& mutation, const ExportNodes& nodes) {
    const std::string name = mutation.value("buffer_name", mutation.value("parameter_name", ""));
    const Operand content = nodes.operand({{"as_tensor", mutation.at("arg")}});
    for (const auto& [value, weight] : model_.graph.weights) {
      if (weight.name != name) continue;
      model_.graph.append({nullptr, {}, {}, "copy_", {}}, aten_op("copy_"),
                          {Operand::of(value), content});
    }
  }

  std::string version_;
  std::vector<InputSpec> inputs_;
  std::optional<int64_t> fixed_batch_;
  Model model_;
};

}  // namespace

std::unique_ptr<ModelFile> open_export(PyTorchStreamReader& archive, at::Device device) {
  return std::make_unique<ExportFile>(archive, device);
}

}  // namespace dropcast
