#include "common/job/spec.h"

#include "common/base/units.h"
#include "common/job/run_length.h"
#include "tests/support.h"

namespace ballast {
namespace {

v1::JobSpec SpecWith(const std::string& changes) {
  auto spec =
      Proto<v1::JobSpec>(R"(model { path: "m" } data { train: "/t" } training { steps: 9 })");
  spec.MergeFrom(Proto<v1::JobSpec>(changes));
  return spec;
}

TEST(Spec, DefaultsFillGapsKeepZerosAndAreStable) {
  v1::JobSpec spec =
      SpecWith("optimizer { max_grad_norm: 0 } data { shuffle: false } model { lora {} }");
  ASSERT_EQ(ErrorOf(CompleteSpec(spec)), "");
  EXPECT_EQ(spec.optimizer().max_grad_norm(), 0);
  EXPECT_FALSE(spec.data().shuffle());
  EXPECT_EQ(spec.training().precision(), "bf16");
  EXPECT_EQ(spec.loss_scale().initial(), 65536);
  EXPECT_THAT(spec.model().lora().targets(), ElementsAre("all-linear"));
  const std::string once = spec.SerializeAsString();
  ASSERT_EQ(ErrorOf(CompleteSpec(spec)), "");
  EXPECT_EQ(spec.SerializeAsString(), once);
}

TEST(Spec, AWrongValueIsRefusedByItsPath) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"resources { ranks: 0 }", "resources.ranks is 0"},
      {"resources { memory_per_rank: '512' }", "resources.memory_per_rank: \"512\""},
      {"training { epochs: 1 }", "training.epochs cannot be set with training.steps"},
      {"training { precision: 'bf61' }",
       "training.precision cannot be \"bf61\". Did you mean bf16?"},
      {"training { evaluate_every: 5 }", "training.evaluate_every needs"},
      {"data { overlap: 1024 }", "data.overlap is 1024"},
      {"data { validation_fraction: 1 }", "data.validation_fraction is 1"},
      {"optimizer { learning_rate: nan }", "optimizer.learning_rate is nan"},
      {"optimizer { betas: 0.9 }", "optimizer.betas must be two"},
      {"optimizer { epsilon: 0 }", "optimizer.epsilon is 0"},
      {"optimizer { schedule: 'cosine_with_restarts' }", "optimizer.cycles is required"},
      {"optimizer { decay_steps: 3 }", "optimizer.decay_steps applies only"},
      {"loss_scale { initial: 0.5 }", "loss_scale.initial is 0.5"},
      {"loss_scale { initial: inf }", "loss_scale.initial is inf"},
      {"checkpoint { keep: 0 }", "checkpoint.keep is 0"},
      {"checkpoint { every: '10' }", "checkpoint.every: \"10\""},
      {"model { lora {} adapter: 'a' }", "model.lora cannot be set with model.adapter"},
  };
  for (const auto& [changes, start] : cases) {
    v1::JobSpec spec = SpecWith(changes);
    EXPECT_THAT(ErrorOf(CompleteSpec(spec)), testing::StartsWith(start));
  }
}

TEST(Spec, StepsLeftFollowTheBatchSizeFromWhereTheRunStands) {
  const auto spec = Proto<v1::JobSpec>("training { epochs: 3 batch_size: 4 }");
  EXPECT_EQ(TotalSteps(spec, 9, {}), 9);
  // Seven steps at another batch size left it one row into the second epoch.
  EXPECT_EQ(TotalSteps(spec, 9, Proto<v1::TrainState>("step: 7 rows_seen: 10")), 7 + 2 + 3);
  EXPECT_FALSE(IsFinished(spec, 9, Proto<v1::TrainState>("step: 8 rows_seen: 26")));
  EXPECT_TRUE(IsFinished(spec, 9, Proto<v1::TrainState>("step: 2 rows_seen: 27")));
}

TEST(Units, SizesAndDurationsAreReadAsPeopleWriteThem) {
  EXPECT_EQ(ParseBytes("512MiB").value(), 512 << 20);
  EXPECT_EQ(ParseBytes("1.5 gb").value(), 1'500'000'000);
  EXPECT_EQ(ParseSpan("1h 30min").value(), absl::Minutes(90));
  for (const char* text : {"", "MiB", "512", "512M", "-1GB", "0GB", "1,5GB", "99999999999TB"}) {
    EXPECT_FALSE(ParseBytes(text).ok()) << text;
  }
  for (const char* text : {"", "0", "0s", "-5s", "inf", "5"})
    EXPECT_FALSE(ParseSpan(text).ok()) << text;
}

TEST(Spec, ALaunchersNameAmongAScriptsArgumentsIsNoLauncher) {
  auto spec = Proto<v1::JobSpec>(
      "command: ['python', 'torchrun.py', '--strategy', 'deepspeed'] resources { ranks: 2 }");
  EXPECT_EQ(ErrorOf(CompleteSpec(spec)), "");
}

}  // namespace
}  // namespace ballast
