#include <fcntl.h>

#include "common/checkpoint/snapshot_slot.h"
#include "tests/support.h"
#include "worker/agent/link/network.h"
#include "worker/agent/peer/peer_server.h"
#include "worker/agent/snapshots/shard_exchange.h"

namespace ballast {
namespace {

using testing::HasSubstr;

absl::Status Go(int64_t /*bytes*/) { return absl::OkStatus(); }

// Two nodes with a rank each, of which the second serves.
class Peers : public testing::Test {
 protected:
  Peers() {
    const auto job = Proto<v1::Assignment>("job_id: 'a' spec { checkpoint { snapshots: true } }");
    EXPECT_EQ(ErrorOf(ours_.Prepare(job, 1)), "");
    EXPECT_EQ(ErrorOf(theirs_.Prepare(job, 1, /*first_rank=*/1)), "");
    auto [socket, port] = Listen("127.0.0.1").value();
    peer_.set_address("127.0.0.1");
    peer_.set_port(port);
    peer_.add_ranks(0);
    server_.emplace(
        std::move(socket), background_,
        [this](PeerChannel& channel, const v1::PeerRequest& request, const Meter& meter) {
          return request.has_copy() ? TakeCopy(channel, request.copy(), theirs_, meter)
                                    : ServeShard(channel, request.fetch(), theirs_, meter);
        });
    server_->SetSecrets({{"a", "secret"}});
  }
  ~Peers() override { background_.Stop(1); }

  SnapshotSlot slot() { return SnapshotSlot(ours_.SlotsOf("a", 0)[0]); }

  v1::PeerRequest::Copy Seal(int step, const std::string& shard) {
    auto copy = Proto<v1::PeerRequest::Copy>(
        absl::StrCat("snapshot { attempt: 1 state { step: ", step, " } } bytes: ", shard.size()));
    EXPECT_EQ(pwrite(slot().fd(), shard.data(), shard.size(), SnapshotSlot::kRecordBytes),
              std::ssize(shard));
    EXPECT_EQ(ErrorOf(slot().Seal(copy.snapshot())), "");
    return copy;
  }

  absl::Status Send(const v1::PeerRequest::Copy& copy, const std::string& secret,
                    const Meter& meter = Go) {
    ASSIGN_OR_RETURN(PeerChannel channel, PeerChannel::Open(peer_, "a", secret));
    return SendCopy(channel, copy, slot().fd(), meter);
  }

  bool Has(const v1::PeerRequest::Copy& copy) {
    return theirs_.FindShard("a", copy.snapshot(), 0) != nullptr;
  }

  SnapshotStore ours_{{.on_cpus = 1 << 30}};
  SnapshotStore theirs_{{.on_cpus = 2 << 20}};
  v1::Peer peer_;
  Background background_;
  std::optional<PeerServer> server_;
};

TEST_F(Peers, ACopyComesBackByteForByte) {
  const std::string shard = std::string(700'000, 'x') + "end";
  const auto copy = Seal(3, shard);
  ASSERT_EQ(ErrorOf(Send(copy, "secret")), "");
  ours_.KeepOnly({});
  auto task = Proto<v1::Task>("job_id: 'a'");
  *task.add_holders() = peer_;
  const Scratch scratch;
  ASSERT_EQ(ErrorOf(FetchShard(task, "secret", copy.snapshot(), 0, ours_, scratch / "shard", Go)),
            "");
  EXPECT_EQ(ReadFile(scratch / "shard", 1 << 20).value(), shard);
}

TEST_F(Peers, OnlyThePresentTasksSecretIsLetIn) {
  const auto copy = Seal(3, "shard");
  EXPECT_FALSE(Send(copy, "guess").ok());
  EXPECT_FALSE(PeerChannel::Open(peer_, "other", "").ok());
  PeerChannel early = PeerChannel::Open(peer_, "a", "secret").value();
  server_->SetSecrets({{"a", "the next task's"}});
  EXPECT_FALSE(SendCopy(early, copy, slot().fd(), Go).ok());
  EXPECT_FALSE(Has(copy));
}

TEST_F(Peers, ACopyThatIsOverwrittenOrCutOffDoesNotCount) {
  const auto copy = Seal(3, std::string(700'000, 'x'));
  EXPECT_FALSE(Send(copy, "secret", [](int64_t) { return absl::CancelledError(); }).ok());
  EXPECT_TRUE(absl::IsAborted(Send(copy, "secret", [&](int64_t) { return slot().Unseal(); })));
  EXPECT_FALSE(Has(copy));
}

TEST_F(Peers, CopiesKeepToTheBudgetAndGiveWayToSlots) {
  EXPECT_THAT(ErrorOf(Send(Seal(2, std::string(3 << 20, 'x')), "secret")),
              HasSubstr("--snapshot-memory"));
  const auto copy = Seal(3, std::string(1 << 20, 'x'));
  ASSERT_EQ(ErrorOf(Send(copy, "secret")), "");
  EXPECT_TRUE(Has(copy));
  EXPECT_EQ(ErrorOf(theirs_.Resize(Proto<v1::Assignment>("job_id: 'a'"), 0, 600'000)), "");
  EXPECT_FALSE(Has(copy));
}

TEST_F(Peers, RanksWaitOnlyForACopyThatIsExpected) {
  Seal(3, "shard");
  EXPECT_FALSE(slot().AwaitsCopy());
  slot().ExpectCopies(true);
  EXPECT_TRUE(slot().AwaitsCopy());
  slot().NoteCopied(3);
  EXPECT_FALSE(slot().AwaitsCopy());
  Seal(5, "shard");
  EXPECT_TRUE(slot().AwaitsCopy());
  slot().ExpectCopies(false);
  EXPECT_FALSE(slot().AwaitsCopy());
}

}  // namespace
}  // namespace ballast
