// The trainer's side of tests/step_rules.json.
#include <nlohmann/json.hpp>

#include "common/base/proto_json.h"
#include "common/job/out_of_memory.h"
#include "common/job/spec.h"
#include "tests/support.h"
#include "worker/trainer/data/batch_order.h"
#include "worker/trainer/optim/scaler.h"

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
