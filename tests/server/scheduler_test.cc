#include "server/scheduler/scheduler.h"

#include "absl/strings/str_join.h"
#include "tests/support.h"

namespace ballast {
namespace {

Capacity Cpus(const std::string& name, int slots, int free) {
  return {.node = name, .cpu_slots = slots, .free_cpu_slots = free, .gpus = 0, .free_gpus = {}};
}

Demand Wants(const std::string& id, int ranks, int priority = 0, const std::string& user = "") {
  return {.ranks = ranks, .device = "cpu", .id = id, .user = user, .priority = priority};
}

Holder Holds(const std::string& id, int ranks, int priority = 0, int started = 0) {
  return {
      .id = id, .ranks = ranks, .priority = priority, .started = absl::FromUnixSeconds(started)};
}

// "a:2 b:1", or why it waits.
std::string Where(const Placement& placement) {
  if (placement.shares.empty()) return placement.reason;
  return absl::StrJoin(placement.shares, " ", [](std::string* out, const Share& share) {
    absl::StrAppend(out, share.node, ":", share.devices.size());
  });
}

std::vector<std::string> Where(const Decisions& decisions) {
  std::vector<std::string> all;
  all.reserve(decisions.placements.size());
  for (const Placement& placement : decisions.placements) all.push_back(Where(placement));
  return all;
}

TEST(Scheduler, AJobTakesAsFewNodesAsItCanAndTheFullestWithRoom) {
  const std::vector nodes = {Cpus("a", 4, 4), Cpus("b", 4, 2), Cpus("c", 4, 3), Cpus("d", 4, 1)};
  EXPECT_THAT(Where(Place({Wants("x", 2), Wants("y", 4)}, nodes)), ElementsAre("b:2", "a:4"));
  EXPECT_THAT(Where(Place({Wants("x", 6)}, nodes)), ElementsAre("a:4 b:2"));
  EXPECT_THAT(Where(Place({Wants("x", 8)}, nodes)), ElementsAre("a:4 c:3 d:1"));
}

TEST(Scheduler, TheNodesWithTheSnapshotAreTakenIfTheyHaveRoom) {
  Demand demand = Wants("x", 3);
  demand.preferred = {{"b", 1}, {"a", 2}};
  EXPECT_THAT(Where(Place({demand}, {Cpus("a", 4, 4), Cpus("b", 4, 3)})), ElementsAre("b:1 a:2"));
  EXPECT_THAT(Where(Place({demand}, {Cpus("a", 4, 1), Cpus("b", 4, 3)})), ElementsAre("b:3"));
}

TEST(Scheduler, AJobThatCannotResumeDoesNotGoAheadOfOneThatWaits) {
  Demand small = Wants("small", 1);
  const auto placed = [&] {
    return Where(Place({Wants("large", 4), small}, {Cpus("a", 4, 2)}, {Holds("x", 2)}))[1];
  };
  EXPECT_EQ(placed(), "a:1");
  small.resumable = false;
  EXPECT_THAT(placed(), HasSubstr("not known to resume"));
}

TEST(Scheduler, AnAvoidedNodeIsUsedOnlyWhereTheOthersLackRoom) {
  Demand demand = Wants("x", 2);
  demand.avoided = "a";
  EXPECT_THAT(Where(Place({demand}, {Cpus("a", 2, 2), Cpus("b", 4, 4)})), ElementsAre("b:2"));
  EXPECT_THAT(Where(Place({demand}, {Cpus("b", 4, 1), Cpus("a", 2, 2)})), ElementsAre("b:1 a:1"));
}

TEST(Scheduler, AutoTakesGpusAndWaitsForThemWhileCpuJobsGoOn) {
  Capacity node = Cpus("a", 8, 8);
  node.gpus = 4;
  node.free_gpus = {"cuda:0", "cuda:2", "cuda:3"};
  const auto placed =
      Place({{2, "auto", "w"}, {1, "cuda", "x"}, {1, "auto", "y"}, {8, "cpu", "z"}}, {node})
          .placements;
  EXPECT_THAT(placed[0].shares[0].devices, ElementsAre("cuda:0", "cuda:2"));
  EXPECT_THAT(placed[1].shares[0].devices, ElementsAre("cuda:3"));
  EXPECT_EQ(placed[2].reason, "Waiting for 1 GPU to be free.");
  EXPECT_EQ(Where(placed[3]), "a:8");
  EXPECT_EQ(placed[3].passed, "");
}

TEST(Scheduler, PriorityComesFirstThenTheUserWithFewestSlotsThenAge) {
  Holder held = Holds("h", 1, 9);
  held.user = "ann";
  const std::vector queue = {Wants("a1", 1, 0, "ann"), Wants("b1", 1, 0, "bob"),
                             Wants("b2", 1, 0, "bob"), Wants("a2", 1, 1, "ann")};
  std::vector<std::string> order;
  for (int free = 1; free <= 4; ++free) {
    const Decisions decisions = Place(queue, {Cpus("n", 5, free)}, {held});
    for (size_t i = 0; i < queue.size(); ++i) {
      const bool is_new = std::ranges::count(order, queue[i].id) == 0;
      if (is_new && !decisions.placements[i].shares.empty()) order.push_back(queue[i].id);
    }
  }
  EXPECT_THAT(order, ElementsAre("a2", "b1", "b2", "a1"));
}

TEST(Scheduler, OnlyAsManyAsNeededArePreemptedTheLeastImportantAndYoungestFirst) {
  const std::vector running = {Holds("old", 2, 0, 1), Holds("young", 2, 0, 2), Holds("low", 1, -1),
                               Holds("equal", 3, 5)};
  const auto victims = [&](int ranks) {
    return Place({Wants("x", ranks, 5)}, {Cpus("a", 8, 0)}, running).placements[0].victims;
  };
  EXPECT_THAT(victims(1), ElementsAre("low"));
  EXPECT_THAT(victims(2), ElementsAre("young"));
  EXPECT_THAT(victims(3), testing::UnorderedElementsAre("low", "young"));
  EXPECT_THAT(victims(6), IsEmpty()) << "it would not fit even so";
}

TEST(Scheduler, SlotsThatAreBeingFreedForAJobGoToNoOther) {
  Holder victim = Holds("v", 2);
  victim.leaving = true;
  const Decisions decisions =
      Place({Wants("big", 3, 1), Wants("small", 1)}, {Cpus("a", 3, 1)}, {victim});
  EXPECT_TRUE(decisions.placements[0].claims);
  EXPECT_THAT(decisions.placements[0].victims, IsEmpty());
  EXPECT_EQ(Where(decisions.placements[1]), "Waiting for 1 CPU slot to be free.");
}

TEST(Scheduler, AJobPassesOneThatWaitsAndYieldsOnceThatIsEnough) {
  const auto placed = Place({Wants("never", 9), Wants("big", 4), Wants("small", 1)},
                            {Cpus("a", 4, 1)}, {Holds("h", 3)})
                          .placements;
  EXPECT_THAT(placed[0].reason, HasSubstr("it needs 9 CPU slots, and those that take work have 4"));
  EXPECT_EQ(placed[1].reason, "Waiting for 4 CPU slots to be free.");
  EXPECT_EQ(placed[2].passed, "big");

  Holder small = Holds("small", 1);
  small.passed = "big";
  EXPECT_THAT(
      Place({Wants("big", 4)}, {Cpus("a", 4, 0)}, {Holds("h", 3), small}).placements[0].victims,
      IsEmpty());
  EXPECT_THAT(Place({Wants("big", 4)}, {Cpus("a", 4, 3)}, {small}).placements[0].victims,
              ElementsAre("small"));
}

TEST(Scheduler, AnElasticJobTakesWhatThereIsAndGrowsOnlyIntoSlotsThatNobodyWaitsFor) {
  Demand demand = Wants("x", 4);
  demand.min_ranks = 2;
  EXPECT_THAT(Where(Place({demand}, {Cpus("a", 3, 3)})), ElementsAre("a:3"));
  Holder shrunk = Holds("x", 2);
  shrunk.more_ranks = 2;
  EXPECT_THAT(Place({}, {Cpus("a", 3, 1)}, {shrunk}).growing, ElementsAre("x"));
  EXPECT_THAT(Place({Wants("y", 1)}, {Cpus("a", 3, 1)}, {shrunk}).growing, IsEmpty());
  EXPECT_THAT(Place({Wants("y", 2)}, {Cpus("a", 3, 1)}, {shrunk}).growing, IsEmpty());
}

TEST(Scheduler, ATokensLimitHoldsOverAllItsUsersJobsAndHoldsUpNobodyElse) {
  std::vector queue = {Wants("a1", 2, 0, "ann"), Wants("a2", 2, 0, "ann"), Wants("b", 4, 0, "bob")};
  queue[0].max_slots = queue[1].max_slots = 3;
  EXPECT_THAT(Where(Place(queue, {Cpus("a", 8, 8)})),
              ElementsAre("a:2", HasSubstr("its token allows 3 slots"), "a:4"));
}

Capacity Open(Capacity node) {
  node.allows_commands = true;
  return node;
}

Demand Command(Demand demand) {
  demand.command = true;
  return demand;
}

TEST(Scheduler, ACommandGoesOnlyToNodesThatAllowItAndHoldsUpNobodyOnTheOthers) {
  EXPECT_THAT(Where(Place({Command(Wants("x", 1))}, {Cpus("a", 4, 4)})),
              ElementsAre(kWaitingForCommands));
  const auto placed = Place({Command(Wants("x", 1)), Command(Wants("y", 2)), Wants("z", 4)},
                            {Open(Cpus("a", 2, 2)), Cpus("b", 4, 4)})
                          .placements;
  EXPECT_EQ(Where(placed[0]), "a:1");
  EXPECT_EQ(placed[1].reason, "Waiting for 2 CPU slots to be free.");
  EXPECT_EQ(Where(placed[2]), "b:4");
  EXPECT_EQ(placed[2].passed, "");
}

TEST(Scheduler, ACommandPreemptsOnlyJobsWhoseSlotsItCanUse) {
  Holder on_open = Holds("open", 2, 0, 1);
  on_open.open_ranks = 2;
  const Decisions decisions =
      Place({Command(Wants("x", 2, 1))}, {Open(Cpus("a", 2, 0)), Cpus("b", 4, 2)},
            {on_open, Holds("closed", 2, 0, 2)});
  EXPECT_THAT(decisions.placements[0].victims, ElementsAre("open"));
}

}  // namespace
}  // namespace ballast
