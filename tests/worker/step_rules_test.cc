// The trainer's side of tests/step_rules.json.
#include <nlohmann/json.hpp>

#include "common/base/proto_json.h"
#include "common/checkpoint/retention.h"
#include "common/data/batch_order.h"
#include "common/job/out_of_memory.h"
#include "common/job/spec.h"
#include "tests/support.h"
#include "worker/trainer/policy/replay.h"
#include "worker/trainer/policy/saving.h"
#include "worker/trainer/policy/scaler.h"

namespace ballast {
namespace {

nlohmann::json Cases(const char* kind) {
  return nlohmann::json::parse(std::ifstream(BALLAST_STEP_RULES)).at(kind);
}

TEST(StepRules, TheScalerMoves) {
  for (const nlohmann::json& each : Cases("scaler")) {
    auto spec = Proto<v1::JobSpec>(R"(model { path: "m" } data { train: "/t" }
        training { steps: 9 precision: "fp16" })");
    ASSERT_EQ(ErrorOf(FromJson(each["rules"].dump(), *spec.mutable_loss_scale())), "");
    spec.mutable_loss_scale()->set_initial(16);
    ASSERT_EQ(ErrorOf(CompleteSpec(spec)), "");
    v1::Scaler scaler = StartingScaler(spec, {});
    std::vector<double> scales;
    for (const char step : each["steps"].get<std::string>()) {
      scaler = NextScaler(spec.loss_scale(), scaler, step == 'X');
      scales.push_back(scaler.scale());
    }
    EXPECT_EQ(scales, each["scales"].get<std::vector<double>>()) << each;
  }
}

template <typename Message>
Message Parsed(const nlohmann::json& json) {
  Message message;
  EXPECT_EQ(ErrorOf(FromJson(json.dump(), message)), "");
  return message;
}

Verdict VerdictOf(const nlohmann::json& json) {
  using enum Verdict::Kind;
  if (json.is_number()) return {.loss = json.get<double>(), .where = ""};
  return {.kind = json == "forward" ? kBadForward : kBadGradient, .where = "w"};
}

TEST(StepRules, ABatchIsRunUntilItIsSettled) {
  for (const nlohmann::json& each : Cases("replays")) {
    auto spec =
        Proto<v1::JobSpec>(R"(model { path: "m" } data { train: "/t" } training { steps: 9 })");
    spec.MergeFrom(Parsed<v1::JobSpec>(each["spec"]));
    ASSERT_EQ(ErrorOf(CompleteSpec(spec)), "");
    const auto state = Parsed<v1::TrainState>(each["state"]);
    Replays replays(spec, state, "fp32");
    nlohmann::json runs;
    while (replays.outcome() == Replays::Outcome::kRun) {
      const Verdict verdict = VerdictOf(each["verdicts"].at(runs.size()));
      runs.push_back(replays.widened() ? nlohmann::json("wide") : nlohmann::json(replays.scale()));
      replays.Take(verdict);
    }
    std::vector<std::string> events;
    for (const v1::Event& event : replays.Events()) {
      events.push_back(absl::StrCat(v1::Event::Kind_Name(event.kind()), ": ", event.message()));
    }
    constexpr std::array kOutcomes = {"run", "update", "skip", "diverged"};
    EXPECT_EQ(runs, each["runs"]);
    EXPECT_EQ(kOutcomes.at(static_cast<size_t>(replays.outcome())), each["outcome"]) << each;
    EXPECT_EQ(replays.ScalerAfter().scale(), each["scale"]) << each;
    EXPECT_EQ(nlohmann::json(events), each["events"]);
    if (each.contains("divergence"))
      EXPECT_EQ(replays.Divergence(), each["divergence"].get<std::string>());
  }
}

TEST(StepRules, AWideRunTakesSmallerMicroBatchesAndGradientsAreClipped) {
  for (const nlohmann::json& each : Cases("wide_micro_batches")) {
    EXPECT_EQ(WideMicroBatch(each[0], each[1].get<std::string>()), each[2]) << each;
  }
  for (const nlohmann::json& each : Cases("clipping")) {
    EXPECT_NEAR(ClipFactor(each[0], each[1]), each[2], 1e-6) << each;
  }
}

TEST(StepRules, RowsComeInOneOrder) {
  for (const nlohmann::json& each : Cases("orders")) {
    const BatchOrder order{
        .rows = each["rows"], .batch_size = 6, .shuffle = true, .seed = each["seed"]};
    EXPECT_EQ(nlohmann::json(order.BatchAfter(each["rows_seen"])), each["batch"]);
  }
}

TEST(StepRules, ACheckpointIsDue) {
  v1::CheckpointSpec spec;
  for (const nlohmann::json& each : Cases("due")) {
    spec.set_every_steps(each[0]);
    EXPECT_EQ(IsStepDue(spec, each[1], each[2]), each[3]) << each;
  }
  for (const nlohmann::json& each : Cases("best")) {
    spec.set_keep_best(each["keep_best"]);
    v1::TrainState state;
    std::string best;
    for (const double loss : each["losses"])
      best += RememberValidation(spec, loss, state) ? 'B' : '.';
    EXPECT_EQ(best, each["best"].get<std::string>());
  }
  absl::Duration delay;
  for (const int seconds : Cases("retry_seconds")) {
    EXPECT_EQ(delay = NextRetryDelay(delay), absl::Seconds(seconds));
  }
}

TEST(StepRules, OldCheckpointsExpire) {
  for (const nlohmann::json& each : Cases("retention")) {
    v1::CheckpointSpec spec;
    spec.set_keep(each["keep"]);
    spec.set_keep_best(each["keep_best"]);
    std::vector<v1::Checkpoint> all;
    for (const nlohmann::json& loss : each["losses"]) {
      v1::Checkpoint& checkpoint = all.emplace_back();
      checkpoint.set_state(v1::Checkpoint::COMMITTED);
      checkpoint.set_path(absl::StrCat(all.size() - 1));
      if (!loss.is_null()) checkpoint.set_validation_loss(loss);
    }
    std::set<int> expired;
    for (const std::string& path : Expired(all, spec)) expired.insert(std::stoi(path));
    EXPECT_EQ(nlohmann::json(expired), each["expired"]);
  }
}

TEST(StepRules, RanksShareABatch) {
  for (const nlohmann::json& each : Cases("shares")) {
    const auto sizes = each["sizes"].get<std::vector<int64_t>>();
    const auto ranks = static_cast<int>(sizes.size());
    for (int rank = 0; rank < ranks; ++rank) {
      EXPECT_EQ(ShareOf(each["rows"], rank, ranks).size(), sizes[rank]) << each;
    }
  }
}

TEST(StepRules, RunningOutOfMemoryIsKnownByItsWords) {
  for (const nlohmann::json& text : Cases("out_of_memory")) {
    EXPECT_TRUE(SaysOutOfMemory(text.get<std::string>())) << text;
  }
  for (const nlohmann::json& text : Cases("not_out_of_memory")) {
    EXPECT_FALSE(SaysOutOfMemory(text.get<std::string>())) << text;
  }
}

}  // namespace
}  // namespace ballast
