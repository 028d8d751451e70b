// The trainer's pure functions: the batch order, the shard layout and the alarms.
#include <cmath>
#include <numeric>
#include <random>

#include "common/data/batch_order.h"
#include "common/job/room_watch.h"
#include "tests/support.h"
#include "worker/trainer/engine/stragglers.h"
#include "worker/trainer/policy/divergence.h"
#include "worker/trainer/sharding/shard_layout.h"

namespace ballast {
namespace {

TEST(BatchOrder, EveryEpochIsAPermutationWhateverTheSizes) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    const BatchOrder order{.rows = 1 + static_cast<int64_t>(random() % 600),
                           .batch_size = 1 + static_cast<int64_t>(random() % 40),
                           .shuffle = true,
                           .seed = static_cast<int32_t>(random())};
    std::vector<int64_t> seen;
    while (std::ssize(seen) < order.rows) {
      const std::vector<int64_t> batch = order.BatchAfter((trial * order.rows) + std::ssize(seen));
      seen.insert(seen.end(), batch.begin(), batch.end());
    }
    std::vector<int64_t> all(order.rows);
    std::iota(all.begin(), all.end(), 0);
    std::ranges::sort(seen);
    ASSERT_EQ(seen, all) << "trial " << trial;
  }
}

// A checkpoint stores only a position, so another order would resume on other rows.
TEST(BatchOrder, TheOrderOfFormat1NeverChanges) {
  const BatchOrder order{.rows = 1000, .batch_size = 4, .shuffle = true, .seed = 7};
  EXPECT_THAT(order.BatchAfter(0), ElementsAre(414, 168, 37, 656));
  EXPECT_THAT(order.BatchAfter(1998), ElementsAre(603, 611));
}

TEST(ShardLayout, RanksOwnEveryElementOnceInWholeBlocks) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 200; ++trial) {
    Model model;
    for (int i = 0; i < 12; ++i) {
      model.parameters.push_back({.name = "",
                                  .shape = {1 + static_cast<int64_t>(random() % 2000)},
                                  .unit = i / 5,
                                  .trainable = random() % 2 == 0});
      if (Parameter& last = model.parameters.back(); !last.trainable && random() % 2 == 0) {
        last.quantization = Quantization::kDoubleNf4;
        last.shape.push_back(30);
      }
    }
    const int ranks = 1 + static_cast<int>(random() % 9);
    std::vector<int64_t> covered(model.parameters.size(), 0);
    for (const BucketLayout& bucket : LayOutBuckets(model, ranks)) {
      for (int rank = 0; rank < ranks; ++rank) {
        for (const Piece& piece : bucket.PiecesOf(rank)) {
          ASSERT_EQ(piece.begin, covered[piece.parameter]) << "trial " << trial;
          ASSERT_EQ((piece.begin % kBlock) + (piece.offset % kBlock), 0);
          ASSERT_EQ((piece.begin % bucket.alignment()) + (piece.offset % bucket.alignment()), 0);
          ASSERT_LE(piece.offset + piece.count, bucket.shard_elements);
          covered[piece.parameter] += piece.count;
        }
      }
    }
    for (size_t i = 0; i < covered.size(); ++i)
      ASSERT_EQ(covered[i], model.parameters[i].elements());
  }
}

TEST(ShardLayout, MatricesLieEndToEndThoughBiasesComeBetweenThem) {
  Model model;
  for (const int64_t rows : {64, 16, 16}) {
    model.parameters.push_back({.name = "", .shape = {rows, 32}, .role = Parameter::Role::kLinear});
    model.parameters.push_back({.name = "", .shape = {rows}, .role = Parameter::Role::kBias});
  }
  const BucketLayout bucket = LayOutBuckets(model, 2).front();
  std::vector<int64_t> offsets(model.parameters.size());
  for (const BucketLayout::Member& member : bucket.members)
    offsets[member.parameter] = member.offset;
  EXPECT_THAT(offsets, ElementsAre(0, 3072, 2048, 3328, 2560, 3584));
}

TEST(RoomWatch, RoomMustLastAndLaterAttemptsWaitLonger) {
  const auto at = [](int seconds) { return absl::FromUnixSeconds(seconds); };
  RoomWatch watch(100, /*attempt=*/2);
  EXPECT_FALSE(watch.Look(100, at(0)));
  EXPECT_FALSE(watch.Look(99, at(9)));
  EXPECT_FALSE(watch.Look(100, at(11)));
  EXPECT_FALSE(watch.Look(100, at(20)));
  EXPECT_TRUE(watch.Look(100, at(21)));
  watch.BeginAgain();
  EXPECT_FALSE(watch.Look(100, at(22)));
}

// The messages from 100 steps with these loads.
std::vector<std::string> Alarms(const std::function<std::vector<Stragglers::Load>(int)>& loads) {
  Stragglers stragglers;
  std::vector<std::string> messages;
  for (int step = 0; step < 100; ++step) {
    if (const auto message = stragglers.Note(loads(step))) messages.push_back(*message);
  }
  return messages;
}

TEST(Stragglers, OnlyARankThatStaysSlowAtEqualWorkIsNamedAndOnlyOnce) {
  using Loads = std::vector<Stragglers::Load>;
  EXPECT_THAT(Alarms([](int) { return Loads{{1, 9}, {2, 9}, {1, 9}}; }),
              ElementsAre(HasSubstr("Rank 1 keeps the others waiting: it takes 2.0 times")));
  EXPECT_THAT(Alarms([](int step) { return Loads{{1, 9}, {step == 33 ? 99.0 : 1, 9}}; }),
              IsEmpty());
  EXPECT_THAT(Alarms([](int) { return Loads{{2, 18}, {1, 9}, {0.1, 0}}; }), IsEmpty());
  EXPECT_THAT(Alarms([](int) { return Loads{{1, 9}}; }), IsEmpty());
}

TEST(Divergence, ASpikeIsMeasuredAgainstTheMedianOfRecentSteps) {
  const auto spec = Proto<v1::RecoverySpec>("spike_factor: 3");
  v1::TrainState state;
  for (const double loss : {2, 2, 50, 2}) RememberLoss(loss, state);
  EXPECT_EQ(SpikeLimit(spec, state), std::nullopt);
  RememberLoss(2, state);
  EXPECT_EQ(SpikeLimit(spec, state), 6);
  EXPECT_EQ(SpikeLimit({}, state), std::nullopt);
  for (int step = 0; step < 13; ++step) RememberLoss(1, state);
  EXPECT_EQ(SpikeLimit(spec, state), 3);
}

TEST(Divergence, RowsAreNamedFromOneAndInOrder) {
  EXPECT_THAT(NameOffendingRows({{8, NAN}, {4, 1}, {1, 9}}, 5), HasSubstr("from rows 2 and 9 of"));
  EXPECT_THAT(NameOffendingRows({{8, 1}, {4, 1}}, {}), HasSubstr("the batch is rows 5 and 9 of"));
}

}  // namespace
}  // namespace ballast
