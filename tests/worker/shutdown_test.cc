#include "worker/agent/keeper/shutdown.h"

#include "tests/support.h"
#include "worker/agent/watch/watchdog.h"

namespace ballast {
namespace {

using Action = Shutdown::Action;

constexpr absl::Time kStart = absl::UnixEpoch();
constexpr absl::Duration kGrace = absl::Seconds(30);
constexpr absl::Duration kMoment = absl::Milliseconds(1);

Shutdown Listening(bool is_rank_0 = true) {
  Shutdown shutdown(is_rank_0, kGrace);
  EXPECT_EQ(shutdown.OnHello(true, kStart), Action::kNone);
  return shutdown;
}

TEST(Shutdown, ACommandThatDoesNotListenGetsOneSigtermAndThenSigkill) {
  Shutdown shutdown(true, kGrace);
  EXPECT_EQ(shutdown.Yield(kStart), Action::kSigterm);
  EXPECT_EQ(shutdown.Stop(kStart), Action::kNone);
  EXPECT_EQ(shutdown.OnTick(kStart + kGrace - kMoment), Action::kNone);
  EXPECT_EQ(shutdown.OnTick(kStart + kGrace), Action::kSigkill);
  EXPECT_EQ(shutdown.Kill(), Action::kNone);
}

TEST(Shutdown, AScriptThatListensHasTimeForAsLongAsItSaves) {
  Shutdown shutdown = Listening();
  EXPECT_EQ(shutdown.Stop(kStart), Action::kAskToStop);
  const absl::Time later = kStart + kStorageDeadline - kMoment;
  shutdown.OnReport(Proto<v1::ScriptReport>("phase: SAVING"), later);
  EXPECT_EQ(shutdown.OnTick(later + kStorageDeadline - kMoment), Action::kNone);
  EXPECT_EQ(shutdown.OnTick(later + kStorageDeadline), Action::kSigterm);
}

TEST(Shutdown, AFailedSaveCallsOffAYieldButNotAStop) {
  const auto failed = Proto<v1::ScriptReport>("save_failed { yield_called_off: true }");
  Shutdown shutdown = Listening();
  EXPECT_EQ(shutdown.Yield(kStart), Action::kAskToYield);
  shutdown.OnReport(failed, kStart);
  EXPECT_EQ(shutdown.OnTick(kStart + absl::Hours(9)), Action::kNone);
  EXPECT_EQ(shutdown.request(), Shutdown::Request::kNone);
  shutdown.Stop(kStart);
  shutdown.OnReport(failed, kStart);
  EXPECT_EQ(shutdown.OnTick(kStart + absl::Hours(9)), Action::kSigterm);
}

TEST(Shutdown, OnlyRank0IsAskedToYieldOrGivenADeadline) {
  Shutdown shutdown = Listening(false);
  EXPECT_EQ(shutdown.Yield(kStart), Action::kNone);
  EXPECT_EQ(shutdown.Stop(kStart), Action::kAskToStop);
  EXPECT_EQ(shutdown.OnTick(kStart + absl::Hours(9)), Action::kNone);
}

TEST(Shutdown, ALateHelloIsToldOfTheRequest) {
  Shutdown shutdown(true, kGrace);
  shutdown.Stop(kStart);
  EXPECT_EQ(shutdown.OnHello(true, kStart), Action::kAskToStop);
}

TEST(Shutdown, TheChildOfAShellThatSigtermReachedFirstGetsItsGrace) {
  Shutdown shutdown(true, kGrace);
  EXPECT_EQ(shutdown.OnExited(/*by_sigterm=*/true, false, kStart), Action::kNone);
  shutdown.OnSignal(kStart + kMoment);
  EXPECT_EQ(shutdown.OnExited(true, false, kStart + absl::Seconds(9)), Action::kNone);
  EXPECT_EQ(shutdown.OnExited(true, /*group_is_empty=*/true, kStart + absl::Seconds(9)),
            Action::kSigkill);
  EXPECT_TRUE(shutdown.signalled());
}

TEST(Shutdown, WhatOutlivesItsCommandOrItsOwnFailureIsKilled) {
  EXPECT_EQ(Listening().OnExited(false, false, kStart), Action::kSigkill);
  Shutdown shutdown = Listening();
  shutdown.OnReport(Proto<v1::ScriptReport>("failure {}"), kStart);
  EXPECT_EQ(shutdown.OnTick(kStart + absl::Seconds(2)), Action::kNone);
  EXPECT_EQ(shutdown.OnTick(kStart + absl::Seconds(3)), Action::kSigkill);
}

}  // namespace
}  // namespace ballast
