// What the agent works out about a command, without processes.
#include "common/storage/folder_store.h"
#include "common/storage/rank_log.h"
#include "tests/support.h"
#include "worker/agent/keeper/environment.h"
#include "worker/agent/keeper/exit_report.h"

namespace ballast {
namespace {

using v1::Attempt;

TEST(CommandEnvironment, OnlyTheTasksGpusAreVisibleAndLocalRanksNumberThem) {
  const auto start = Proto<v1::KeeperCommand::Start>(
      "task { devices: ['cuda:1', 'cuda:3'] first_rank: 4 } local_rank: 1");
  const auto visible = [&](const Environment& inherited) {
    return EnvironmentOf(start, inherited, "").at("CUDA_VISIBLE_DEVICES");
  };
  EXPECT_EQ(visible({}), "1,3");
  EXPECT_EQ(visible({{"CUDA_VISIBLE_DEVICES", "4,GPU-ab, 6, 7"}}), "GPU-ab,7");
  EXPECT_EQ(GreetingOf(start).device(), "cuda:1");
  EXPECT_EQ(EnvironmentOf(start, {}, "").at("RANK"), "5");
}

TEST(CommandEnvironment, TheJobsVariablesBeatTheAgentsWhichBeatTheDefaults) {
  const auto start = Proto<v1::KeeperCommand::Start>(R"(
      task { devices: 'cpu' train { spec { env { key: 'OMP_NUM_THREADS' value: '9' }
                                           env { key: 'HF_HOME' value: '/job' } } } }
      interface: 'eth1')");
  const Environment all = EnvironmentOf(
      start,
      {{"HF_HOME", "/agent"}, {"NCCL_SOCKET_IFNAME", "ib0"}, {"BALLAST_TOKEN", "x"}, {"RANK", "7"}},
      "");
  EXPECT_EQ(all.at("OMP_NUM_THREADS"), "9");
  EXPECT_EQ(all.at("HF_HOME"), "/job");
  EXPECT_EQ(all.at("NCCL_SOCKET_IFNAME"), "ib0");
  EXPECT_EQ(all.at("GLOO_SOCKET_IFNAME"), "eth1");
  EXPECT_EQ(all.at("RANK"), "0");
  EXPECT_FALSE(all.contains("BALLAST_TOKEN"));
}

std::string Raised(std::string_view exception, std::string_view prefix = "") {
  return absl::StrCat(prefix, "Traceback (most recent call last):\n", prefix,
                      "  File \"train.py\", line 1, in <module>\n", prefix, exception, "\n");
}

TEST(ExitReport, TheExceptionThatEndedTheProcessIsFoundAmongTheNoise) {
  const std::string log = absl::StrCat(
      Raised("OSError: dealt with"), "10%\r20%\r", Raised("ValueError: the one", "[rank12]: "),
      "Exception ignored in: <function Loader.__del__>\n", Raised("AttributeError: an aside"));
  const v1::RankFailure failure = FailureInLog(log, 1).value();
  EXPECT_EQ(failure.message(), "ValueError: the one");
  EXPECT_EQ(failure.traceback() + "\n", Raised("ValueError: the one"));
  EXPECT_EQ(FailureInLog("It went wrong.\n", 1), std::nullopt);
  EXPECT_EQ(FailureInLog(Raised("OSError: x") + "a\nb\n", 1, /*lines_after=*/1), std::nullopt);
}

TEST(ExitReport, AnExceptionThatTheScriptOutlivedIsNotItsCause) {
  const auto followed = [](std::string_view line, size_t lines_after) {
    std::string log = Raised("MemoryError");
    for (int count = 0; count < 50; ++count) absl::StrAppend(&log, line, "\n");
    return FailureInLog(log, 1, lines_after).has_value();
  };
  EXPECT_FALSE(followed("step 7", 15));
  for (const char* noise : {"wandb: Synced", "[rank1]:[W1226 x.cpp:1] Warning", "frame #3: f"}) {
    EXPECT_TRUE(followed(noise, 3)) << noise;
  }
}

TEST(ExitReport, WhatPythonOrAShellCannotFindIsNotTriedAgain) {
  for (const auto& [line, status] : std::vector<std::pair<std::string, int>>{
           {"sh: 0: cannot open x.sh: No such file", 2},
           {"sh: 1: cd: can't cd to x", 2},
           {"bash: line 1: cd: x: No such file or directory", 1},
           {"/usr/bin/python3: can't find '__main__' module in '/x'", 1}}) {
    EXPECT_EQ(FailureInLog(line, status).value().cause(), Attempt::INVALID) << line;
    EXPECT_EQ(FailureInLog(line, 3), std::nullopt) << line;
  }
}

TEST(ExitReport, RunningOutOfMemoryIsToldFromOtherFaults) {
  for (const std::string& log :
       {Raised("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"),
        Raised("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"),
        Raised("MemoryError: Caught MemoryError in DataLoader worker process 0."),
        Raised("DistBackendError: NCCL error\nLast error:\nCuda failure 2 'out of memory'"),
        Raised("DistBackendError: NCCL error\nLast error:\nFailed to CUDA calloc 10485760 bytes"),
        std::string("╭─ Traceback (most recent call last) ─╮\n│ x.py:1 in f │\n╰─╯\nMemoryError\n"),
        std::string("terminate called after throwing an instance of 'std::bad_alloc'\n")}) {
    EXPECT_EQ(FailureInLog(log, 1).value().cause(), Attempt::OUT_OF_MEMORY) << log;
  }
  const std::string survived = "CUDA out of memory; trying less\n" + Raised("KeyError: 'x'");
  EXPECT_EQ(FailureInLog(survived, 1).value().cause(), Attempt::CRASH);
  constexpr std::string_view kRecorded =
      R"({"message": {"message": "E: NCCL\n'out of memory'", "extraInfo": {"py_callstack": ""}}})";
  EXPECT_EQ(FailureInErrorFile(kRecorded).value().cause(), Attempt::OUT_OF_MEMORY);
}

TEST(ExitReport, OnlyACollectivesErrorMeansALostPeer) {
  const auto cut_off = [](std::string_view exception) {
    return FailureInLog(Raised(exception), 1).value().lost_peer();
  };
  EXPECT_TRUE(cut_off("RuntimeError: [gloo/transport/tcp/pair.cc:1] Connection closed by peer"));
  EXPECT_TRUE(cut_off("torch.distributed.DistBackendError: NCCL error: remote process exited"));
  EXPECT_FALSE(cut_off("ConnectionResetError: [Errno 104] Connection reset by peer"));
}

TEST(ExitReport, TextsAreCutToTheirLimitsAndStayUtf8) {
  std::string long_text = "\xff";
  for (int count = 0; count < 10'000; ++count) long_text += "€";
  const v1::RankFailure failure = FailureInLog(Raised("E: " + long_text), 1).value();
  EXPECT_LE(failure.message().size(), kMaxMessageBytes + 3);
  EXPECT_LE(failure.traceback().size(), kMaxTracebackBytes + 6);
  EXPECT_TRUE(v1::RankFailure().ParseFromString(failure.SerializeAsString()));
  for (const char* broken : {"", "[]", R"({"message": "text"})", R"({"message": {"mess)"}) {
    EXPECT_EQ(FailureInErrorFile(broken), std::nullopt);
  }
}

TEST(RankLog, AtEveryLengthItsBeginningAndEndAreReadAtTheirOwnOffsets) {
  constexpr int64_t kPart = 10;
  const Scratch scratch;
  LogWriter writer(scratch / "log", kPart);
  std::string all;
  for (int count = 0; count < 40; ++count) {
    const std::string more(count % 13, static_cast<char>('A' + count));
    writer.Write(more);
    all += more;
    int64_t offset = 0;
    int64_t kept = 0;
    while (true) {
      const LogPiece piece = ReadLogPiece(LocalStore(), scratch / "log", offset, 7, kPart).value();
      if (piece.data.empty()) break;
      ASSERT_EQ(piece.data, all.substr(piece.offset, piece.data.size()));
      ASSERT_TRUE(offset > 0 || piece.offset == 0);
      offset = piece.offset + std::ssize(piece.data);
      kept += std::ssize(piece.data);
    }
    EXPECT_EQ(offset, std::ssize(all));
    EXPECT_GE(kept, std::min(std::ssize(all), 2 * kPart));
    EXPECT_LE(kept, 3 * kPart);
    EXPECT_EQ(ReadLogPiece(LocalStore(), scratch / "log", std::nullopt, 8, kPart).value().data,
              all.substr(all.size() - std::min<size_t>(8, all.size())));
  }
}

}  // namespace
}  // namespace ballast
