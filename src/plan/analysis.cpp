#include "plan/analysis.h"

#include <algorithm>

#include "axes/probe.h"
#include "model/edit.h"
#include "model/graph_text.h"
#include "plan/alone.h"
#include "plan/cost.h"
#include "plan/observer.h"
#include "plan/reference.h"
#include "sites/norms.h"
#include "sites/preprocess.h"
#include "support/errors.h"

namespace dropcast {
namespace {

[[noreturn]] void refuse_mixing(const std::string& culprit) {
  refuse(
      "{} mixes rows, so a row's result would depend on its batch. Every row must be computed on "
      "its own, and come out along one axis",
      culprit);
}

/// A reading, and what its structure shows about the rows.
struct Finding {
  Finding(Reading given, const SiteShapes& other_batch)
      : reading(std::move(given)),
        lifted(
            lift_rows(reading.canonical, reading.n_rows(), other_batch, reading.rows[0].device())),
        doubt(reading.reads_data) {
    if (lifted.verdict.kind != Verdict::kSeparate && (doubt.empty() || mixes()))
      doubt = reading.canonical.nodes[lifted.verdict.position].label();
  }

  bool mixes() const { return lifted.verdict.kind == Verdict::kMixed; }

  Reading reading;
  LiftedGraph lifted;
  std::string doubt;  ///< The node to blame, unless the rows are shown to be separate.
};

bool is_same_memory(const at::Tensor& a, const at::Tensor& b) {
  return a.const_data_ptr() == b.const_data_ptr() && a.strides() == b.strides();
}

/// The first node of `a` that is not as in `b`, with the same constants, or nothing.
std::string first_difference(const Graph& given_a, const Graph& given_b) {
  const Graph a = renumber(given_a);
  const Graph b = renumber(given_b);
  for (size_t i = 0; i < a.nodes.size(); ++i) {
    const auto is_same = [&](ValueId value) {
      const at::Tensor mine = weight_of(a, Operand::of(value));
      const at::Tensor theirs = weight_of(b, Operand::of(value));
      return a.types[value] == b.types[value] && mine.defined() == theirs.defined() &&
             (!mine.defined() || is_same_memory(mine, theirs) || agree(mine, theirs));
    };
    if (i == b.nodes.size() || call_text(a.nodes[i]) != call_text(b.nodes[i]) ||
        !std::ranges::all_of(a.nodes[i].inputs(), is_same)) {
      return a.nodes[i].label();
    }
  }
  return a.outputs == b.outputs ? "" : "the model's output";
}

[[noreturn]] void refuse_output(const Reading& reading, size_t output) {
  const Graph& graph = reading.canonical;
  refuse(
      "an output of the model, of shape {} for {} rows, does not have one entry for each row. "
      "Choose another with --output",
      shape_text(graph.types[graph.outputs[output]].shape), reading.n_rows());
}

/// With any doubt, each row is to run alone.
Analysis conclude(const Finding& found) {
  const Reading& reading = found.reading;
  const Graph& canonical = reading.canonical;
  Analysis analysis;
  SiteTable table;
  for (Site site : reading.sites) {
    // One that is on and missing here feeds only a shape.
    const auto rows = found.lifted.sites.find(site.stream.site);
    if (site.is_on() && rows == found.lifted.sites.end()) continue;
    if (site.is_on()) {
      site.stream.layout = rows->second && !found.doubt.empty() ? Layout{} : rows->second;
      table[site.stream.site] = site;
    }
    analysis.sites.push_back(site);
  }
  std::vector<Type> outputs;
  for (size_t i = 0; i < canonical.outputs.size(); ++i) {
    const std::optional<Layout>& rows = found.lifted.outputs[i];
    if (!rows) refuse_output(reading, i);
    const Type& type = outputs.emplace_back(
        canonical.types[canonical.outputs[i]].for_one_of(reading.n_rows(), *rows));
    const std::string& name = reading.output_names[i];
    const bool is_added = name == kSeenOutput || name == kAugmentedOutput;
    (is_added ? analysis.added_outputs : analysis.outputs)
        .push_back({name, type.row_shape(), type.dtype});
  }
  const auto inputs = collect(canonical.inputs, [&](ValueId input) {
    return canonical.types[input].for_one_of(reading.n_rows(), {});
  });
  analysis.reference = make_reference(bind_sites(reading.plain, table), reading.n_rows(),
                                      !found.doubt.empty(), inputs, outputs);
  analysis.reference_rows = reading.n_rows();
  analysis.runs_alone = found.doubt;
  analysis.graph = found.doubt.empty() ? observed("lift_rows", found.lifted.graph) : canonical;
  analysis.dense_flops = count_flops(canonical, reading.n_rows());
  analysis.has_half_precision = std::ranges::any_of(canonical.nodes, [&](const Node& node) {
    return at::isReducedFloatingType(canonical.type(node).dtype);
  });
  analysis.head = reading.head;
  analysis.mode = reading.mode;
  analysis.kept_in_eval = reading.kept_in_eval;
  analysis.frozen_norms = list_frozen_norms(reading.plain);
  return analysis;
}

Analysis conclude_for_one_row(Finding found) {
  if (!found.doubt.empty()) std::ranges::fill(found.lifted.outputs, Layout{});
  return conclude(found);
}

class Analyser {
 public:
  Analyser(const ModelFile& file, const Tensors& examples, const ModelRequest& request)
      : file_(file), examples_(examples), request_(request), batches_(file.batches()) {}

  Analysis analyse() const {
    if (!batches_.may_vary) return with_fixed_batch(batches_.fixed[0]);
    std::optional<Reading> two;
    std::optional<Reading> three;
    try {
      two = read(2);
      three = read(3);
    } catch (const InputError&) {
      return with_some_fixed_batch();
    }
    const SiteShapes shapes = site_shapes(two->canonical);
    Finding found(*two, site_shapes(three->canonical));
    if (found.doubt.empty()) {
      // A size that has found its way into the arithmetic shows as a difference.
      const Finding other(*three, shapes);
      found.doubt = other.doubt.empty() ? first_difference(found.lifted.graph, other.lifted.graph)
                                        : other.doubt;
    }
    if (found.doubt.empty()) return conclude(found);
    // What looks like mixing may be the batch size of a trace's example.
    if (batches_.is_traced && batches_.fixed[0] > 1 &&
        found.lifted.verdict.kind != Verdict::kUnknown)
      return with_fixed_batch(batches_.fixed[0]);
    if (found.mixes()) refuse_mixing(found.doubt);
    // The graph for one row can't mix any, and lifting keeps that so.
    const Reading one = read(1);
    if (compare_with_rows_alone(*two, one)) return conclude_for_one_row({one, shapes});
    if (!batches_.is_traced || batches_.fixed[0] == 1) refuse_mixing(found.doubt);
    return with_fixed_batch(batches_.fixed[0]);
  }

 private:
  Reading read(int64_t n_rows) const { return read_model(file_, examples_, n_rows, request_); }

  /// Called while an error is handled, which stands unless the file takes one batch size.
  Analysis with_some_fixed_batch() const {
    const std::exception_ptr first = std::current_exception();
    for (const int64_t n_rows : batches_.fixed) {
      try {
        return with_fixed_batch(n_rows);
      } catch (const InputError&) {
        if (batches_.is_traced) throw;
      }
    }
    std::rethrow_exception(first);
  }

  Analysis with_fixed_batch(int64_t n_rows) const {
    Finding found(read(n_rows), {});
    if (found.mixes()) refuse_mixing(found.doubt);
    if (n_rows == 1) return conclude_for_one_row(std::move(found));
    if (found.doubt.empty()) return conclude(found);
    const auto layouts = compare_with_rows_alone(found.reading, found.reading);
    if (!layouts) refuse_mixing(found.doubt);
    found.lifted.outputs.assign(layouts->begin(), layouts->end());
    return conclude(found);
  }

  const ModelFile& file_;
  const Tensors& examples_;
  const ModelRequest& request_;
  Batches batches_;
};

}  // namespace

Analysis analyse(const ModelFile& file, const Tensors& examples, const ModelRequest& request) {
  const at::NoTF32Guard true_float32;
  Analysis analysis = Analyser(file, examples, request).analyse();
  check_against_evaluation(file, examples, analysis.reference_rows);
  analysis.head.prepare();
  std::vector<std::string> names;
  for (size_t i = 0; i < examples.size(); ++i) {
    if (examples[i].defined()) names.push_back(file.inputs()[i].name);
  }
  analysis.tokens = find_padding(analysis.graph, analysis.runs_alone.empty(), names,
                                 analysis.outputs.at(0).row_shape, request.padding);
  return analysis;
}

}  // namespace dropcast
