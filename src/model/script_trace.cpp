#include "model/script_trace.h"

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/ir/constants.h>

#include "model/edit.h"
#include "model/script_recorder.h"
#include "support/errors.h"

namespace dropcast {
namespace {

namespace jit = torch::jit;
namespace prim = c10::prim;

using NodeTest = bool (*)(const jit::Node&);

jit::Function& called_function(const jit::Node& call) {
  return *call.input(0)->type()->expectRef<c10::FunctionType>().function();
}

bool has_node(const jit::Block& block, NodeTest test) {
  return std::any_of(block.nodes().begin(), block.nodes().end(), [&](const jit::Node* node) {
    if (node->kind() == prim::CallFunction) {
      return has_node(*jit::toGraphFunction(called_function(*node)).graph()->block(), test);
    }
    return test(*node) || std::ranges::any_of(node->blocks(), [&](const jit::Block* inner) {
             return has_node(*inner, test);
           });
  });
}

bool has_node(const c10::ClassType& type, NodeTest test) {
  return std::ranges::any_of(type.methods(), [&](jit::Function* method) {
    return has_node(*jit::toGraphFunction(*method).graph()->block(), test);
  });
}

bool is_random(const jit::Node& node) {
  const std::string_view name = node.kind().toUnqualString();
  return name.find("dropout") != std::string::npos || name == "lstm" || name == "gru" ||
         name.starts_with("rnn_") || node.isNondeterministic();
}

/// Scripted code passes a module's flag to its dropout. A trace has a constant there.
bool was_traced_in_eval_mode(const jit::Node& node) {
  const c10::FunctionSchema* schema = node.maybeSchema();
  const auto position = schema == nullptr ? std::nullopt : schema->argumentIndexWithName("train");
  const auto flag = position ? jit::toIValue(node.input(*position)) : std::nullopt;
  return flag && flag->isBool() && !flag->toBool();
}

/// Its fast path, which only eval mode takes, skips the Dropout modules inside it.
bool is_fused_layer(const jit::Node& node) {
  return std::string_view(node.kind().toUnqualString()) == "_transformer_encoder_layer_fwd";
}

bool has_drawing_part(const c10::ClassType& type) {
  return std::ranges::any_of(type.containedTypes(), [](const c10::TypePtr& attribute) {
    const auto part = attribute->cast<c10::ClassType>();
    return part && part->is_module() && (draws_itself(*part) || has_drawing_part(*part));
  });
}

/// Which modules are in training mode.
enum class Training : uint8_t { kNone, kThoseThatDraw, kAndThoseAbove };

class Tracer {
 public:
  Tracer(const jit::Module& module, at::Device device, Training training)
      : recorder_(device), device_(device), training_(training) {
    for (const auto& entry : module.named_modules())
      paths_.emplace(entry.value._ivalue().get(), entry.name);
    for (const auto& entry : module.named_attributes()) {
      if (entry.value.isTensor()) recorder_.add_weight(entry.name, entry.value.toTensor());
    }
  }

  Model trace(const jit::Module& module, Stack arguments) {
    for (c10::IValue& argument : arguments) {
      if (!argument.isTensor()) continue;
      argument = argument.toTensor().clone();
      recorder_.add_input(argument.toTensor());
    }
    arguments.insert(arguments.begin(), module._ivalue());
    add_outputs(call(module.get_method("forward").function(), arguments).at(0), "");
    if (model_.output_names.empty()) refuse("the model returns no tensor");
    model_.graph = recorder_.graph();
    return model_;
  }

  /// Whether a module that does not draw, and has a part that does, has read its training flag.
  bool has_asked_above() const { return has_asked_above_; }
  bool has_called_all_that_draw() const {
    return std::ranges::all_of(paths_, [&](const auto& entry) {
      return called_.contains(entry.first) || entry.second.empty() ||
             !draws_itself(*entry.first->type());
    });
  }

 private:
  using Values = std::unordered_map<const jit::Value*, c10::IValue>;

  void add_outputs(const c10::IValue& value, const std::string& path) {
    const auto inside = [&](const std::string& key) {
      return path.empty() ? key : path + "." + key;
    };
    if (value.isTensor()) {
      recorder_.add_output(value.toTensor());
      model_.output_names.push_back(path.empty() ? "output" : path);
    } else if (value.isGenericDict()) {
      for (const auto& entry : value.toGenericDict()) {
        add_outputs(entry.value(), inside(entry.key().isString() ? entry.key().toStringRef()
                                                                 : c10::str(entry.key())));
      }
    } else if (value.isTuple() || value.isList()) {
      const auto fields = value.isTuple() ? value.toTupleRef().type()->schema() : nullptr;
      const Stack items =
          value.isTuple() ? value.toTupleRef().elements().vec() : value.toListRef().vec();
      for (size_t i = 0; i < items.size(); ++i) {
        add_outputs(items[i], inside(fields ? fields->arguments()[i].name() : std::to_string(i)));
      }
    }
  }

  Stack call(jit::Function& function, const Stack& arguments) {
    Values values;
    return run_block(*jit::toGraphFunction(function).graph()->block(), arguments, values);
  }

  Stack run_block(const jit::Block& block, const Stack& arguments, Values& values) {
    const auto read = [&](const jit::Value* value) { return values.at(value); };
    for (size_t i = 0; i < arguments.size(); ++i) values[block.inputs()[i]] = arguments[i];
    for (const jit::Node* node : block.nodes()) {
      const Stack results = run_node(*node, collect(node->inputs(), read), values);
      for (size_t i = 0; i < node->outputs().size(); ++i) values[node->output(i)] = results.at(i);
    }
    return collect(block.outputs(), read);
  }

  Stack run_loop(const jit::Node& node, Stack carried, Values& values) {
    const int64_t n_rounds = carried[0].toInt();
    carried.erase(carried.begin());
    for (int64_t round = 0; round < n_rounds && carried[0].toBool(); ++round) {
      carried[0] = round;
      carried = run_block(*node.blocks()[0], carried, values);
    }
    return {carried.begin() + 1, carried.end()};
  }

  Stack call_method(const jit::Node& node, const Stack& arguments) {
    const c10::ivalue::Object& self = arguments[0].toObjectRef();
    const auto path = paths_.find(&self);
    called_.insert(&self);
    const std::vector<Scope> outer = scopes_;
    if (path != paths_.end() && !path->second.empty() &&
        (outer.empty() || outer.back().path != path->second)) {
      scopes_.push_back({path->second, self.type()->name().value_or("Module").name(),
                         std::to_string(n_calls_++)});
    }
    Stack results = call(self.type()->getMethod(node.s(c10::attr::name)), arguments);
    scopes_ = outer;
    return results;
  }

  c10::IValue attribute(const c10::ivalue::Object& object, const std::string& name) {
    if (name != "training" || !paths_.contains(&object)) return object.getAttr(name);
    model_.has_training_rates = true;
    if (draws_itself(*object.type())) return training_ != Training::kNone;
    if (has_node(*object.type(), is_fused_layer)) return true;
    if (!has_drawing_part(*object.type())) return false;
    has_asked_above_ = true;
    return training_ == Training::kAndThoseAbove;
  }

  c10::IValue constant(const jit::Node& node) const {
    const c10::IValue value = jit::toIValue(node.output()).value_or(c10::IValue());
    if (value.isDevice()) return device_;
    // A list may be appended to.
    return value.isList() ? value.toList().copy() : value;
  }

  static c10::IValue construct(const jit::Node& node, const Stack& items) {
    const c10::TypePtr type = node.output()->type();
    if (const auto tuple = type->cast<c10::TupleType>()) {
      return tuple->name() ? c10::ivalue::Tuple::createNamed(items, tuple)
                           : c10::ivalue::Tuple::create(items);
    }
    if (const auto dict = type->cast<c10::DictType>()) {
      c10::impl::GenericDict result(dict->getKeyType(), dict->getValueType());
      for (size_t i = 0; i < items.size(); i += 2) result.insert_or_assign(items[i], items[i + 1]);
      return result;
    }
    c10::impl::GenericList list(type->containedType(0));
    for (const c10::IValue& item : items) list.push_back(item);
    return list;
  }

  Stack run_node(const jit::Node& node, Stack args, Values& values) {
    const std::string_view name = node.kind().toUnqualString();
    if (name == "Constant") return {constant(node)};
    if (name == "If") return run_block(*node.blocks()[args[0].toBool() ? 0 : 1], {}, values);
    if (name == "Loop") return run_loop(node, std::move(args), values);
    if (name == "CallMethod") return call_method(node, args);
    if (name == "CallFunction") return call(called_function(node), {args.begin() + 1, args.end()});
    if (name == "GetAttr") return {attribute(args[0].toObjectRef(), node.s(c10::attr::name))};
    if (name == "SetAttr") {
      if (paths_.contains(&args[0].toObjectRef())) {
        refuse(
            "the model changes its attribute {} on every call, which is state carried between rows",
            node.s(c10::attr::name));
      }
      args[0].toObjectRef().setAttr(node.s(c10::attr::name), args[1]);
      return {};
    }
    if (name == "CreateObject") {
      const auto type = node.output()->type()->expect<c10::ClassType>();
      if (type->name().value_or("object").name() == "autocast") {
        refuse("the model has an autocast block, which is supported only through dropcast.export");
      }
      return {c10::ivalue::Object::create(type, type->numAttributes())};
    }
    if (name.ends_with("Construct")) return {construct(node, args)};
    if (name == "TupleUnpack") return args[0].toTupleRef().elements().vec();
    if (name == "ListUnpack") return args[0].toListRef().vec();
    if (name == "TupleSlice") {
      const Stack items = args[0].toTupleRef().elements().vec();
      return {c10::ivalue::Tuple::create(
          Stack(items.begin() + node.i(c10::attr::beg), items.begin() + node.i(c10::attr::end)))};
    }
    if (name == "isinstance") {
      return {std::ranges::any_of(node.tys(c10::attr::types), [&](const c10::TypePtr& type) {
        return args[0].type()->isSubtypeOf(*type);
      })};
    }
    if (name == "RaiseException")
      refuse("the model raises an error on this input: {}", c10::str(args[0]));
    if (name == "device") return {device_};
    if (name == "unchecked_cast" || name == "cuda" || name == "cpu" || name == "data")
      return {args[0]};
    if (name == "Uninitialized" || name == "warn" || name == "Print" || name == "Enter" ||
        name == "Exit") {
      return Stack(node.outputs().size());
    }
    model_.is_flagged_as_eval |= was_traced_in_eval_mode(node);
    recorder_.call(node, args, scopes_);
    return args;
  }

  ScriptRecorder recorder_;
  at::Device device_;
  Training training_;
  bool has_asked_above_ = false;
  int n_calls_ = 0;
  std::unordered_map<const c10::ivalue::Object*, std::string> paths_;
  std::set<const c10::ivalue::Object*> called_;
  std::vector<Scope> scopes_;
  Model model_;
};

int64_t count_draws(Graph graph) {
  graph.outputs.resize(1);
  return std::ranges::count_if(prune(graph).nodes, [](const Node& node) {
    for (const char* name : {"p", "dropout", "dropout_p"}) {
      if (node.number_arg(name) == 0) return false;
    }
    return node.op->has_tag(at::Tag::nondeterministic_seeded);
  });
}

}  // namespace

bool draws_itself(const c10::ClassType& module_type) { return has_node(module_type, is_random); }

Model trace_with_dropout(const jit::Module& module, const Stack& arguments, at::Device device) {
  Tracer tracer(module, device, Training::kThoseThatDraw);
  Model model = tracer.trace(module, arguments);
  if (!tracer.has_asked_above()) return model;
  try {
    Model wider = Tracer(module, device, Training::kAndThoseAbove).trace(module, arguments);
    return count_draws(wider.graph) > count_draws(model.graph) ? wider : model;
  } catch (const InputError& error) {
    // Some models want targets while training. No draw is lost if all that can draw was called.
    if (tracer.has_called_all_that_draw()) return model;
    refuse(
        "it is not known which dropout the model calls while training, since then {}. Save it with "
        "dropcast.export",
        error.what());
  }
}

Graph trace_evaluation(const jit::Module& module, const Stack& arguments, at::Device device) {
  return Tracer(module, device, Training::kNone).trace(module, arguments).graph;
}

}  // namespace dropcast
