#include "worker/trainer/memory/remedies.h"

#include <algorithm>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "worker/trainer/model/families/registry.h"

namespace ballast {
namespace {

constexpr int kMostTimesTheRanks = 16;
constexpr int32_t kShortestRow = 128;

void AddLora(v1::JobSpec& spec) {
  spec.mutable_model()->mutable_lora()->set_rank(16);
  spec.mutable_model()->mutable_lora()->set_alpha(16);
  spec.mutable_model()->mutable_lora()->add_targets("all-linear");
}

void CutRows(v1::TokenSet& set, int32_t length) {
  set.set_longest_row(std::min(set.longest_row(), length));
  set.set_most_targets(std::min(set.most_targets(), length));
  set.set_tokens(std::min(set.tokens(), set.rows() * length));
}

class Search {
 public:
  Search(const Workload& work, const Budget& budget)
      : work_(work),
        budget_(budget),
        least_(Try([](v1::JobSpec&, v1::Plan&) {}, budget).value_or(v1::Sizing::Estimate())) {}

  using Change = absl::FunctionRef<void(v1::JobSpec&, v1::Plan&)>;

  // Unless it saves nothing. A change that a resume may make is `resumable`.
  void Add(const std::string& line, bool resumable, Change change) {
    Add(line, resumable, Try(change, budget_));
  }

  // With the first of `values` that fits, or else the last.
  template <typename Set>
  void AddFirst(const std::string& field, bool resumable, const std::vector<int32_t>& values,
                const Set& set) {
    for (const int32_t value : values) {
      const auto found = Try([&](auto& spec, auto& plan) { set(spec, plan, value); }, budget_);
      if (value == values.back() || (found && budget_.Holds(*found))) {
        return Add(absl::StrCat(field, ": ", value), resumable, found);
      }
    }
  }

  void AddLargerHost() {
    const auto found = Try([](v1::JobSpec&, v1::Plan&) {}, {.device_bytes = budget_.device_bytes});
    Add("a host with more memory", /*resumable=*/false, found);
  }

  const google::protobuf::RepeatedPtrField<v1::Remedy>& found() const { return found_; }

 private:
  std::optional<v1::Sizing::Estimate> Try(Change change, const Budget& budget) const {
    v1::JobSpec spec = work_.spec;
    v1::Plan plan = work_.plan;
    spec.mutable_training()->set_micro_batch_size(1);
    change(spec, plan);
    absl::StatusOr<Model> model = work_.model;
    if (spec.model().SerializeAsString() != work_.spec.model().SerializeAsString()) {
      model = DescribeModel(spec.model(), plan.model());
    }
    if (!model.ok()) return std::nullopt;
    const Workload changed{*model, spec, plan, work_.compute_capability};
    return EstimateOf(changed, ChooseLayout(changed, budget));
  }

  void Add(const std::string& line, bool resumable,
           const std::optional<v1::Sizing::Estimate>& with) {
    if (!with || (with->bytes() >= least_.bytes() && with->host_bytes() >= least_.host_bytes())) {
      return;
    }
    v1::Remedy& remedy = *found_.Add();
    remedy.set_line(line);
    if (resumable) remedy.set_setting(absl::StrReplaceAll(line, {{": ", "="}}));
    remedy.set_bytes(with->bytes());
    remedy.set_host_bytes(with->host_bytes());
  }

  const Workload& work_;
  Budget budget_;
  v1::Sizing::Estimate least_;
  google::protobuf::RepeatedPtrField<v1::Remedy> found_;
};

}  // namespace

google::protobuf::RepeatedPtrField<v1::Remedy> FindRemedies(const Workload& work,
                                                            const Budget& budget) {
  using Spec = v1::JobSpec;
  using Plan = v1::Plan;
  Search search(work, budget);
  search.Add("training.offload: auto", /*resumable=*/true,
             [](Spec& spec, Plan&) { spec.mutable_training()->set_offload("auto"); });
  search.AddLargerHost();

  std::vector<int32_t> ranks;
  for (int times = 2; times <= kMostTimesTheRanks; times *= 2) {
    ranks.push_back(times * work.spec.resources().ranks());
  }
  search.AddFirst(
      "resources.ranks", /*resumable=*/true, ranks,
      [](Spec& spec, Plan&, int32_t count) { spec.mutable_resources()->set_ranks(count); });

  search.Add("optimizer.type: adamw_8bit", /*resumable=*/false,
             [](Spec& spec, Plan&) { spec.mutable_optimizer()->set_type("adamw_8bit"); });
  const bool has_lora = work.model.lora.has_value();
  if (!has_lora) {
    search.Add("model.lora: {rank: 16}", /*resumable=*/false,
               [](Spec& spec, Plan&) { AddLora(spec); });
  }
  search.Add(has_lora ? "model.quantize: nf4" : "model.lora: {rank: 16} with model.quantize: nf4",
             /*resumable=*/false, [&](Spec& spec, Plan&) {
               if (!has_lora) AddLora(spec);
               if (!work.model.IsQuantized()) spec.mutable_model()->set_quantize("nf4");
             });

  std::vector<int32_t> lengths;
  const int32_t longest =
      std::max(work.plan.train().longest_row(), work.plan.validation().longest_row());
  for (int32_t length = longest / 2; length >= kShortestRow; length /= 2) lengths.push_back(length);
  search.AddFirst("data.sequence_length", /*resumable=*/false, lengths,
                  [](Spec&, Plan& plan, int32_t length) {
                    CutRows(*plan.mutable_train(), length);
                    CutRows(*plan.mutable_validation(), length);
                  });
  return search.found();
}

}  // namespace ballast
